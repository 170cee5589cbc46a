"""Weights & Biases logging, read back from a real offline run."""

import csv
import json
import re
import struct
from pathlib import Path
from typing import NamedTuple

import pytest
import wandb
import yaml
from PIL import Image
from wandb.proto.wandb_internal_pb2 import Record

from congener import CongenerError
from congener.dashboard import build_workspace
from lightning_modules.tracking import Tracker

pytestmark = pytest.mark.usefixtures("prepare_lightning_cli")

# The LevelDB log format.
BLOCK_BYTES = 32768
HEADER_BYTES = 7
FULL_RECORD = 1
LAST_FRAGMENT = 4


class OfflineRun(NamedTuple):
    directory: Path
    records: list[Record]
    output: str


def read_wandb_records(path):
    """Yield the protobuf records of an offline run's LevelDB log, which `wandb sync` would send."""
    content = path.read_bytes()
    offset = HEADER_BYTES
    payload = b""
    while offset + HEADER_BYTES <= len(content):
        remaining_in_block = BLOCK_BYTES - offset % BLOCK_BYTES
        if remaining_in_block < HEADER_BYTES:
            offset += remaining_in_block
            continue
        _, length, fragment_type = struct.unpack_from("<IHB", content, offset)
        offset += HEADER_BYTES
        payload += content[offset : offset + length]
        offset += length
        if fragment_type in (FULL_RECORD, LAST_FRAGMENT):
            yield Record.FromString(payload)
            payload = b""


def decode_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.fixture(scope="module")
def offline_run(
    start_process, wait_for_process, tiny_config_path, herbarium_directory, tmp_path_factory
):
    """A fit as from a notebook that has used W&B, whose service runs on in another directory."""
    directory = tmp_path_factory.mktemp("offline")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        wandb.init(dir=tmp_path_factory.mktemp("notebook"), mode="offline").finish()
        patch.chdir(directory)
        process = start_process(
            "lightning",
            "fit",
            f"--config={tiny_config_path}",
            f"--data.source={herbarium_directory / 'references.csv'}",
            "--trainer.default_root_dir=run",
            "--trainer.enable_progress_bar=true",
            WANDB_PROJECT="moths",
        )
        output = wait_for_process(process)
    (log_path,) = directory.glob("run/wandb/offline-run-*/*.wandb")
    return OfflineRun(log_path.parent, list(read_wandb_records(log_path)), output)


@pytest.fixture(scope="module")
def history(offline_run):
    """The last logged value of each key."""
    values = {}
    for record in offline_run.records:
        values |= decode_items(record.history.item)
    return values


def test_run_logs_metrics_distances_and_confusions(offline_run, history):
    assert history["train/loss"] == pytest.approx(
        history["train/whole/loss"] + history["train/close/loss"]
    )
    assert history["distances/close/positive._type"] == "histogram"
    # 24 photos, each paired with the 3 others of its species and with 16 of other species.
    assert sum(history["distances/close/positive.values"]) == 24 * 3
    assert sum(history["distances/close/negative.values"]) == 24 * 16
    table_path = offline_run.directory / "files" / history["val/confusions.path"]
    confusions = json.loads(table_path.read_text())["data"]
    assert len(confusions) == round(24 * (1 - history["model/top1"]))
    assert len(confusions) > 0
    for _, species, predicted_species, *_ in confusions:
        assert species != predicted_species


def test_run_has_table_and_plot_of_its_metrics(offline_run, history, read_logged_metrics):
    run_directory = offline_run.directory.parents[1]
    with (run_directory / "metrics.csv").open() as file:
        steps = [int(row["step"]) for row in csv.DictReader(file) if row["train/loss"]]
    assert steps == list(range(8))
    metrics = read_logged_metrics(run_directory)
    for name in ("train/loss", "val/top1", "start/top1", "model/top1"):
        assert metrics[name] == pytest.approx(history[name])
    assert Image.open(run_directory / "curves.png").format == "PNG"


def test_output_has_progress_and_no_library_messages(offline_run):
    assert " 8/8 " in offline_run.output
    for text in ("Epoch", "Warning", "site-packages", "TPU", "Tip", "Seed set", "wandb:"):
        assert text not in offline_run.output, offline_run.output


def test_project_comes_from_environment(offline_run):
    assert {record.run.project for record in offline_run.records} == {"", "moths"}


@pytest.mark.parametrize(
    ("online", "environment_mode", "expected_mode"),
    [
        (None, "", "offline"),
        (None, "online", "online"),
        (None, "disabled", "disabled"),
        (True, "", "online"),
        (True, "offline", "offline"),
        (True, "disabled", "disabled"),
        (False, "online", "offline"),
        (False, "disabled", "disabled"),
    ],
)
def test_run_is_online_only_on_request(monkeypatch, online, environment_mode, expected_mode):
    monkeypatch.setenv("WANDB_MODE", environment_mode)
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    assert Tracker(online=online)._wandb_init["mode"] == expected_mode  # no run is started


def test_unknown_mode_is_rejected(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "of")
    with pytest.raises(CongenerError, match="WANDB_MODE is 'of'"):
        Tracker()


def test_run_logs_config_model_and_photos(offline_run):
    config = {}
    paths_by_artifact_type = {}
    for record in offline_run.records:
        config |= decode_items(record.config.update)
        entries = record.artifact.manifest.contents
        paths_by_artifact_type[record.artifact.type] = {entry.path for entry in entries}
    assert config["data"]["init_args"]["seed"] == 0
    expected_model_paths = {"recipe.json", "whole.head.safetensors", "close.head.safetensors"}
    assert paths_by_artifact_type["model"] == expected_model_paths
    assert any(path.endswith(".jpg") for path in paths_by_artifact_type["run_table"])


def test_dashboard_shows_only_logged_metrics(configs_directory, history):
    workspace = build_workspace(configs_directory / "dashboard.yaml", "someone", "congener")
    panels = [panel for section in workspace.sections for panel in section.panels]
    logged_names = {key.partition(".")[0] for key in history}
    logged_names |= {"test/top1", "test/top3", "test/top5"}
    for panel in panels:
        assert panel._to_model()
        metric_names = getattr(panel, "y", None) or getattr(panel, "metrics", None)
        for pattern in metric_names or [getattr(panel, "metric_regex", None) or panel.table_name]:
            assert any(re.fullmatch(pattern, name) for name in logged_names), pattern


def test_sweep_parameters_are_valid_fit_options(run_cli, configs_directory, history, monkeypatch):
    sweep = yaml.safe_load((configs_directory / "sweep.yaml").read_text())
    assert sweep["metric"]["name"] in history
    command = sweep["command"][sweep["command"].index("fit") : -1]
    arguments = [argument.replace("${envvar:SOURCE}", "photos") for argument in command]
    for key, distribution in sweep["parameters"].items():
        value = distribution.get("max") or distribution["values"][-1]
        arguments.append(f"--{key}={value}")
    monkeypatch.chdir(configs_directory.parent)
    result = run_cli(*arguments, "--print_config")
    assert result.exit_code == 0, result.stderr
    assert "lr: 0.003" in result.stdout


def test_online_without_login_fails_without_prompt(
    run_cli, tiny_config_path, monkeypatch, tmp_path
):
    for name in ("HOME", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    result = run_cli(
        "fit", "--config", tiny_config_path, "--data.source=x", "--trainer.logger.online=true"
    )
    assert result.exit_code == 2
    assert "wandb login" in result.stderr
