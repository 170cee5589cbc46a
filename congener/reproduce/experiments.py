"""Run each paper's experiments on those of its datasets that are present."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from congener.reproduce import datasets
from congener.reproduce.datasets import DatasetSpec
from congener.reproduce.profiles import Profile
from congener.reproduce.region_search import run_region_experiments
from congener.reproduce.report import ReportSection, write_reproduction_report
from congener.reproduce.runner import ExperimentRunner
from congener.reproduce.splits import DatasetSplit, split_for_identification, split_for_search
from congener.reproduce.tables import ResultTable
from congener.reproduce.two_view import run_two_view_experiments
from congener.shipped_configs import CONFIG_DIRECTORY
from datamodules.errors import CongenerError
from datamodules.herbarium.dataset import draw_herbarium
from lightning_modules.tracking import Tracker, finish_wandb_run
from retrieval.config.loading import read_config
from retrieval.config.presets import choose_recipe
from retrieval.runtime.cache import compute_cache_key

logger = logging.getLogger("congener")


@dataclass(frozen=True)
class PaperExperiment:
    """One paper's protocol.

    Attributes:
        authors: The citation in section titles.
        datasets: The datasets that the paper evaluates on.
        split_dataset: Splits a dataset's directory into references and queries.
        run_experiments: Computes the result tables, given the published results of the dataset.
    """

    authors: str
    datasets: Sequence[DatasetSpec]
    split_dataset: Callable[[Path, Profile], DatasetSplit]
    run_experiments: Callable[
        [ExperimentRunner, DatasetSplit, Mapping[str, Any]], Iterable[ResultTable]
    ]


PAPER_EXPERIMENTS = {
    "two-view": PaperExperiment(
        authors="Araújo et al.",
        datasets=(datasets.LEAFSNAP, datasets.PLANTCLEF),
        split_dataset=split_for_identification,
        run_experiments=run_two_view_experiments,
    ),
    "regions": PaperExperiment(
        authors="Freytag et al.",
        datasets=(datasets.LEEDS, datasets.CUB),
        split_dataset=split_for_search,
        run_experiments=run_region_experiments,
    ),
}


@dataclass(frozen=True)
class Reproduction:
    """One run of `congener reproduce`.

    Attributes:
        profile: The size of the experiments.
        data_directory: The parent directory of the datasets.
        output_directory: Receives `report.md` and a subdirectory for each dataset.
        download: Whether to download absent datasets that have an archive URL.
        online: Whether to send the runs to W&B.
    """

    profile: Profile
    data_directory: Path
    output_directory: Path
    download: bool = False
    online: bool = False

    def run(self, paper_names: Iterable[str]) -> tuple[int, int]:
        """Run the experiments, and rewrite the report after each dataset.

        Args:
            paper_names: Keys of `PAPER_EXPERIMENTS`.

        Returns:
            The counts of completed and of failed datasets. An absent dataset is in neither.
        """
        os.environ.setdefault("WANDB_SILENT", str(not self.online))
        completed_count = 0
        failed_count = 0
        for paper_name in paper_names:
            experiment = PAPER_EXPERIMENTS[paper_name]
            # The synthetic dataset replaces all of a paper's datasets, so one run is enough.
            for dataset in experiment.datasets[:1] if self.profile.drawn else experiment.datasets:
                dataset_name = "drawn leaves" if self.profile.drawn else dataset.name
                title = f"{experiment.authors} on {dataset_name}"
                try:
                    section = self._load_or_build_section(experiment, dataset, title)
                except CongenerError as error:
                    section = ReportSection(title, f"{dataset.name} failed: {error}")
                    failed_count += 1
                if section.tables:
                    completed_count += 1
                else:
                    logger.warning(section.text)
                section.save(self.output_directory / dataset.key)
                self._write_report()
        return completed_count, failed_count

    def _load_or_build_section(
        self, experiment: PaperExperiment, dataset: DatasetSpec, title: str
    ) -> ReportSection:
        dataset_directory = self._prepare_dataset(dataset)
        if dataset_directory is None:
            return ReportSection(title, dataset.describe_absence(self.data_directory))
        runner = ExperimentRunner(self.output_directory / dataset.key, self.profile, self.online)
        packages = [] if self.profile.drawn else dataset.find_packages(self.data_directory)
        if packages:
            dataset_directory = self.data_directory
            split = split_for_identification(dataset_directory, self.profile, packages)
        else:
            split = experiment.split_dataset(dataset_directory, self.profile)
        cache_key = compute_cache_key(
            [path.name for path in runner.write_split_tables(split)],
            [path.read_bytes() for path in (*self.profile.fit, self.profile.search)],
            choose_recipe(config=self.profile.recipe),
            self.profile.seed,
            self.profile.most_photos,
        )
        saved_section = ReportSection.load(runner.output_directory)
        if saved_section and saved_section.cache_key == cache_key:
            logger.info(f"{title} is done already")
            return saved_section

        published = read_config(CONFIG_DIRECTORY / "reproduce" / "published.yaml")[dataset.key]
        tables = list(experiment.run_experiments(runner, split, published))
        self._log_tables(runner.output_directory, title, tables)
        species_count = len({record.lineage.species for record in split.references})
        text = (
            f"From the folder {dataset_directory.name}: {species_count} species, "
            f"{len(split.references):,} references and {len(split.queries):,} queries; "
            f"{split.description}. "
            f"Published figures are for the original {dataset.name}, unless a caption says not."
        )
        return ReportSection(title, text, cache_key, tables)

    def _prepare_dataset(self, dataset: DatasetSpec) -> Path | None:
        """Generate, download or find a dataset, and return its directory if there is one."""
        if self.profile.drawn:
            directory = self.output_directory / "herbarium"
            if not (directory / "README.txt").exists():  # `draw_herbarium` writes this file last
                draw_herbarium(directory, queries=2, seed=self.profile.seed)
            return directory
        can_download = self.download and dataset.archive_url
        if can_download and not dataset.find_directory(self.data_directory):
            dataset.download(self.data_directory)
        return dataset.find_directory(self.data_directory)

    def _write_report(self) -> None:
        """Write every saved section, including those of papers that this run skips."""
        section_directories = [
            self.output_directory / dataset.key
            for experiment in PAPER_EXPERIMENTS.values()
            for dataset in experiment.datasets
        ]
        write_reproduction_report(
            self.output_directory / "report.md", self.profile.departures, section_directories
        )

    @finish_wandb_run()
    def _log_tables(self, directory: Path, title: str, tables: Sequence[ResultTable]) -> None:
        """Log the tables to W&B. Photos are never logged."""
        tracker = Tracker(str(directory), self.online, name=title)
        for table in tables:
            if table.rows:
                columns = table.columns
                cells = [[row.get(column) for column in columns] for row in table.rows]
                tracker.log_table(table.name, columns, cells)
