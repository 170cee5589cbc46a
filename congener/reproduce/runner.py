"""Run each command of a reproduction once, in its own directory."""

from __future__ import annotations

import csv
import json
import logging
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

from congener import lightning_cli
from congener.collection import Collection
from congener.reproduce.profiles import Profile
from congener.reproduce.splits import DatasetSplit
from congener.shipped_configs import CONFIG_DIRECTORY
from datamodules.errors import CongenerError
from datamodules.records import Record
from lightning_modules.run_directory import CHECKPOINT_DIRECTORY, MODEL_DIRECTORY, archive_results
from retrieval.config.presets import choose_recipe
from retrieval.runtime.cache import compute_cache_key, get_file_signature

logger = logging.getLogger("congener")

EMBEDDINGS_FILE_NAME = "codes.npz"
_DONE_FILE_NAME = "done"
_METRICS_DIRECTORY = "figures"
_HASH_LENGTH = 8
_COLUMNS = ("image", "species", "genus", "family", "box", "region", "observation", "photographer")


@dataclass(frozen=True)
class ExperimentRunner:
    """Creates and reuses the tables, collections and Lightning runs of one dataset.

    Attributes:
        output_directory: Holds them. Each name ends in a hash of its inputs, so none goes stale.
        profile: The configs and the seed.
        online: Whether to send the runs to W&B.
    """

    output_directory: Path
    profile: Profile
    online: bool

    def write_split_tables(self, split: DatasetSplit, prefix: str = "") -> tuple[Path, Path]:
        """Write a split as CSV files.

        Args:
            split: The references and queries.
            prefix: The start of both file names.

        Returns:
            The paths of the reference table and of the query table.
        """
        references_path = self._write_table(f"{prefix}references", split.references)
        queries_path = self._write_table(f"{prefix}queries", split.queries)
        return references_path, queries_path

    def open_collection(self, name: str, table_path: Path) -> Collection:
        """Open or create a collection with the default method.

        Args:
            name: The start of its file name.
            table_path: The table of photos that it is for. They are not added.

        Returns:
            An empty collection, or that of an earlier run.
        """
        recipe = choose_recipe(config=self.profile.recipe)
        key = compute_cache_key(table_path.name, recipe)[:_HASH_LENGTH]
        collection = Collection(self.output_directory / f"{name}-{key}.congener")
        if not collection.path.exists():
            collection.create(config=self.profile.recipe)
        return collection

    def run_fit(self, name: str, references_path: Path, queries_path: Path, *options: str) -> Path:
        """Run or resume `lightning fit`, unless it has finished before.

        Args:
            name: The start of the run directory's name.
            references_path: The table to train on.
            queries_path: A table that is only embedded.
            *options: Further command-line options.

        Returns:
            The run directory, with the model and with both tables' embeddings.
        """
        run_directory = self._get_run_directory(
            name, self.profile.fit, references_path.name, queries_path.name, options
        )
        if (run_directory / _DONE_FILE_NAME).exists():
            return run_directory
        embeddings_path = run_directory / EMBEDDINGS_FILE_NAME
        callback = {
            "class_path": "lightning_modules.save_embeddings.SaveEmbeddings",
            "init_args": {
                "sources": [str(references_path), str(queries_path)],
                "file": str(embeddings_path),
            },
        }
        arguments = [
            "fit",
            *(f"--config={config_path}" for config_path in self.profile.fit),
            f"--data.source={references_path}",
            "--data.split.share=0",
            *options,
            f"--trainer.callbacks+={json.dumps(callback)}",
        ]
        checkpoint_path = run_directory / CHECKPOINT_DIRECTORY / "last.ckpt"
        if checkpoint_path.exists():
            self._run_lightning(run_directory, [*arguments, f"--ckpt_path={checkpoint_path}"])
        # A run that was interrupted after its last step has nothing to resume, so it restarts.
        if not (embeddings_path.exists() and (run_directory / MODEL_DIRECTORY).exists()):
            archive_results(run_directory)
            self._run_lightning(run_directory, arguments)
        (run_directory / _DONE_FILE_NAME).touch()
        checkpoint_path.unlink(missing_ok=True)  # as large as the model
        return run_directory

    def run_test(
        self, name: str, config_name: str, collection: Collection, queries_path: Path, *options: str
    ) -> dict[str, float]:
        """Run `lightning test`, unless it has finished before.

        Args:
            name: The start of the run directory's name.
            config_name: The file name of a built-in config.
            collection: The references.
            queries_path: The table of queries.
            *options: Further command-line options.

        Returns:
            The logged metrics, without their `test/` prefix.
        """
        run_directory = self._get_run_directory(
            name, [self.profile.search], collection.path.name, queries_path.name, options
        )
        if not (run_directory / _DONE_FILE_NAME).exists():
            arguments = [
                "test",
                f"--config={CONFIG_DIRECTORY / config_name}",
                f"--data.source={queries_path}",
                f"--model.collection={collection.path}",
                *options,
            ]
            self._run_lightning(run_directory, arguments)
            (run_directory / _DONE_FILE_NAME).touch()
        with (run_directory / _METRICS_DIRECTORY / "metrics.csv").open(encoding="utf-8") as file:
            last_row = list(csv.DictReader(file))[-1]
        return {key.removeprefix("test/"): float(value) for key, value in last_row.items()}

    def _write_table(self, name: str, records: Sequence[Record]) -> Path:
        buffer = StringIO()
        writer = csv.writer(buffer, lineterminator="\n")
        writer.writerow(_COLUMNS)
        writer.writerows(_build_row(record) for record in records)
        signatures = [get_file_signature(record) for record in records]
        key = compute_cache_key(buffer.getvalue(), signatures)[:_HASH_LENGTH]
        path = self.output_directory / f"{name}-{key}.csv"
        self.output_directory.mkdir(parents=True, exist_ok=True)
        path.write_text(buffer.getvalue(), encoding="utf-8")
        return path

    def _get_run_directory(self, name: str, config_paths: Sequence[Path], *inputs: object) -> Path:
        config_contents = [path.read_bytes() for path in config_paths]
        key = compute_cache_key(config_contents, self.profile.seed, inputs)[:_HASH_LENGTH]
        return self.output_directory / f"{name}-{key}"

    def _run_lightning(self, run_directory: Path, arguments: Sequence[str]) -> None:
        dataset_name = self.output_directory.name
        logger.info(f"{dataset_name}: lightning {arguments[0]}, in {run_directory}")
        run_directory.mkdir(exist_ok=True)
        csv_logger = {
            "class_path": "CSVLogger",
            "init_args": {
                "save_dir": str(run_directory),
                "name": "",
                "version": _METRICS_DIRECTORY,
            },
        }
        wandb_logger = {
            "class_path": "lightning_modules.tracking.Tracker",
            "init_args": {
                "folder": str(run_directory),
                "name": f"{dataset_name} {run_directory.name}",
                "online": self.online,
            },
        }
        common_options = [
            f"--trainer.logger={json.dumps([csv_logger, wandb_logger])}",
            f"--trainer.default_root_dir={run_directory}",
            f"--seed_everything={self.profile.seed}",
            "--trainer.devices=1",
            "--trainer.enable_progress_bar=false",
        ]
        with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()):
            has_failures = lightning_cli.run_lightning_cli([*arguments, *common_options])
        if has_failures:
            raise CongenerError("a reproduction needs the whole set: mend the photos named above")


def _build_row(record: Record) -> tuple[object, ...]:
    """Return the cells of `record` in the order of `_COLUMNS`."""
    return (
        Path(record.name).absolute(),
        record.lineage.species,
        record.lineage.genus,
        record.lineage.family,
        record.box,
        ";".join(map(str, record.regions)),
        record.observation,
        record.photographer,
    )
