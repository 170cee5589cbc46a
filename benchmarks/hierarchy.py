"""Whether any form of coarse-to-fine fusion beats flat scoring, on the default model.

The genus model is a second classifier of the same references, with genera as its classes. Weights
are fixed beforehand, so none is chosen on the queries.
"""

import numpy as np

from benchmarks.sets import PhotoSet, create_parser, load_photo_sets, print_table
from datamodules.records import Lineage
from retrieval.classification.classifier import Classifier
from retrieval.config.recipe import Recipe

RECIPE = Recipe(unsure_below=1.0)  # every query gets every view
GENUS_WEIGHTS = (0.25, 1.0)
SHORTLIST_GENUS_COUNT = 3


def compute_probabilities(photo_set: PhotoSet, lineages):
    """Return the classes and the queries' probabilities `(Q, S)` under these labels."""
    reference_rows, query_rows = photo_set.get_split_rows()
    embeddings = photo_set.load_embeddings()
    classifier = Classifier.fit(RECIPE, lineages, embeddings, reference_rows)
    return classifier.classes.lineages, classifier.score_rows(embeddings, query_rows).probabilities


def measure_fusions(photo_set: PhotoSet):
    """Return the top-1 accuracy of each fusion."""
    lineages = [record.lineage for record in photo_set.read_records()]
    classes, flat = compute_probabilities(photo_set, lineages)
    genera, genus_probabilities = compute_probabilities(
        photo_set, [Lineage(lineage.genus or lineage.species) for lineage in lineages]
    )
    class_genera = np.array([genera.index(Lineage(item.genus or item.species)) for item in classes])
    coarse = genus_probabilities[:, class_genera]
    summed = flat @ (class_genera[:, None] == class_genera)
    cutoffs = np.sort(genus_probabilities)[:, [-SHORTLIST_GENUS_COUNT]]
    scores = {
        "flat": flat,
        "the genus model's best genus, then its species": flat * (coarse == coarse.max(1)[:, None]),
        f"its best {SHORTLIST_GENUS_COUNT} genera": flat * (coarse >= cutoffs),
        "P(genus) × P(species | genus)": coarse * flat / summed.clip(1e-300),
        **{f"flat × P(genus)^{weight}": flat * coarse**weight for weight in GENUS_WEIGHTS},
        "the genus whose species sum highest": flat * np.isclose(summed, summed.max(1)[:, None]),
    }
    targets = [classes.index(lineages[row]) for row in photo_set.get_split_rows()[1]]
    return {name: np.mean(values.argmax(1) == targets) for name, values in scores.items()}


def main():
    sets = load_photo_sets(create_parser(__doc__, ["leafsnap", "moths"]).parse_args())
    results = [measure_fusions(photo_set) for photo_set in sets.values()]
    rows = [[name, *(f"{100 * result[name]:.1f}" for result in results)] for name in results[0]]
    print_table(["fusion", *sets], rows)


if __name__ == "__main__":
    main()
