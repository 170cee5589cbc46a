"""Why the two-view paper's method falls short of its 96% on the original LeafSnap.

Each row changes one thing. `--work` may be the `leafsnap` directory of a reproduction, whose VGG16
fits are then reused.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.sets import create_parser, print_table
from congener.reproduce.profiles import read_profile
from congener.reproduce.rankings import EmbeddedSplit
from congener.reproduce.runner import ExperimentRunner
from congener.reproduce.splits import split_for_identification
from retrieval.arrays import sigmoid, softmax

SPECIES_RANK_OPTION = "--data.samplers.whole.init_args.rank=species"
VARIANTS_OF_BACKBONE = {
    "ConvNeXt": [],
    "ConvNeXt, hard pairs": ["--model.loss=retrieval.siamese.losses.HardNegativeLoss"],
    "ConvNeXt, congener's boxes": ["--model.locator=auto"],
}


def get_leaf_id(record):
    """Return the leaf of a lab photo, which is named COLLECTION-LEAF-VIEW, or None."""
    path = Path(record.name)
    return path.stem.rpartition("-")[0] if "lab" in path.parts else None


def compute_scores(model: EmbeddedSplit, species_model: EmbeddedSplit):
    """Return the class scores `(Q, S)` of each way to fuse the two views."""
    vote = model.rank_queries()
    logits = model.rank_by_views("close").scores.astype(float)
    votes = np.where(np.isfinite(vote.scores), vote.scores / sigmoid(logits), 0)
    flat_logits = logits + species_model.rank_by_views("whole").scores
    return {
        "Eq. 3, s a sigmoid": vote.scores,
        "Eq. 3, s a softmax": votes * softmax(logits),
        "close view alone": logits,
        "both views, flat": flat_logits,
        "both views, among voted genera": np.where(votes > 0, flat_logits, -np.inf),
    }


def main():
    arguments = create_parser(__doc__, ["leafsnap"]).parse_args()
    profile = read_profile("default")
    split = split_for_identification(arguments.data / arguments.sets[0], profile)
    runner = ExperimentRunner(arguments.work, profile, online=False)
    table_paths = runner.write_split_tables(split)
    backbone_runner = replace(runner, profile=replace(profile, fit=(profile.backbone,)))

    swap_options = [SPECIES_RANK_OPTION, "--data.samplers.close.init_args.rank=genus"]
    runs = {
        "VGG16": (
            runner.run_fit("paper", *table_paths),
            runner.run_fit("swapped", *table_paths, *swap_options),
        )
    }
    for label, options in VARIANTS_OF_BACKBONE.items():
        runs[label] = (
            backbone_runner.run_fit("backbone", *table_paths, *options),
            backbone_runner.run_fit("backbone", *table_paths, *options, SPECIES_RANK_OPTION),
        )

    leaf_ids = [get_leaf_id(query) for query in split.queries]
    reference_leaf_ids = {get_leaf_id(record) for record in split.references}
    is_lab = np.array([leaf_id is not None for leaf_id in leaf_ids])
    is_shared = is_lab & np.array([leaf_id in reference_leaf_ids for leaf_id in leaf_ids])
    subsets = {
        "all": np.ones(len(is_lab), bool),
        "lab, leaf among the references": is_shared,
        "lab, another leaf": is_lab & ~is_shared,
        "field": ~is_lab,
    }
    rows = []
    for label, directories in runs.items():
        model, species_model = (EmbeddedSplit.from_run(split, path) for path in directories)
        classes = model.rank_queries().classes
        targets = np.array([classes.index(query.lineage) for query in split.queries])
        for fusion, scores in compute_scores(model, species_model).items():
            is_correct = scores.argmax(1) == targets
            accuracies = [f"{100 * is_correct[mask].mean():.1f}" for mask in subsets.values()]
            rows.append([label, fusion, *accuracies])
    print_table(
        ["twins", "fusion", *(f"{name} ({mask.sum()})" for name, mask in subsets.items())], rows
    )


if __name__ == "__main__":
    main()
