"""No fit deletes or overwrites the output of another."""

import shutil
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import yaml
from jsonargparse import Namespace
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint

from congener import CongenerError, lightning_cli
from congener.run_selection import reserve_run_directory
from datamodules.pair_module import PairDataModule
from datamodules.pairs import PairSampler
from lightning_modules.siamese import SiameseLightningModule
from retrieval.config.recipe import ViewConfig
from retrieval.siamese.projection import Projected
from tests.paths import DATA_DIRECTORY

pytestmark = pytest.mark.usefixtures("prepare_lightning_cli")


@pytest.fixture(autouse=True)
def _change_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fit_arguments(tiny_config_path, herbarium_directory):
    """A one-step fit into the default directory."""
    source = herbarium_directory / "references.csv"
    return "fit", f"--config={tiny_config_path}", f"--data.source={source}", "--trainer.max_steps=1"


def copy_released_run(directory):
    """Copy a run of release 0.2.0, whose config names the directory `run`, and add a user file."""
    directory = shutil.copytree(DATA_DIRECTORY / "run-format-1", Path(directory))
    shutil.copytree(DATA_DIRECTORY / "model-format-1", directory / "model")
    (directory / "model/notes.txt").write_text("user file")
    return directory


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock")
    # This one links to the log of W&B's service, which all runs of a process share.
    paths = (path for path in paths if path.name != "debug-core.log")
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def assert_complete_run(directory):
    for name in ("model/recipe.json", "config.yaml", "split.csv", "checkpoints/last.ckpt"):
        assert Path(directory, name).is_file()


def reserve_directory(stack, directory, checkpoint_path=None, is_explicit=False):
    config = Namespace(trainer=Namespace(default_root_dir=directory), ckpt_path=checkpoint_path)
    return reserve_run_directory(config, is_explicit, stack)


def fit_in_python(herbarium_directory, callbacks=()):
    module = SiameseLightningModule(
        {"whole": Projected(ViewConfig("resnet18.a1_in1k", size=32))}, "otsu"
    )
    samplers = {"whole": PairSampler(pairs=100, taxa=4)}
    data = PairDataModule(
        str(herbarium_directory / "references.csv"), samplers, batches=1, copies=0
    )
    trainer = Trainer(
        default_root_dir="run", max_steps=1, devices=1, logger=False, callbacks=list(callbacks)
    )
    trainer.fit(module, data)


@pytest.mark.parametrize("directory", ["run", "runs/default"])
def test_explicit_directory_with_results_is_rejected(run_cli, fit_arguments, directory):
    expected = read_files(copy_released_run(directory))
    result = run_cli(*fit_arguments, "--trainer.default_root_dir", directory)
    assert result.exit_code == 2
    assert "give --trainer.default_root_dir a new directory" in result.stderr
    assert f"--ckpt_path {Path(directory, 'checkpoints/last.ckpt')}" in result.stderr
    assert read_files(Path(directory)) == expected


def test_default_directory_is_numbered_and_resumed(run_cli, fit_arguments, monkeypatch):
    monkeypatch.delenv("WANDB_DATA_DIR", raising=False)
    expected = read_files(copy_released_run("runs/default"))
    result = run_cli(*fit_arguments)
    assert result.exit_code == 0, result.stderr
    directory = Path("runs/default-2")
    assert f"this fit writes to {directory}" in result.stderr
    assert_complete_run(directory)
    assert (directory / "wandb").is_dir()

    checkpoint_path = directory / "checkpoints/last.ckpt"
    result = run_cli(*fit_arguments, "--trainer.max_steps=2", f"--ckpt_path={checkpoint_path}")
    assert result.exit_code == 0, result.stderr
    assert torch.load(checkpoint_path, weights_only=True)["global_step"] == 2
    assert read_files(Path("runs/default")) == expected


def test_released_checkpoint_resumes_and_earlier_model_is_archived(run_cli, herbarium_directory):
    directory = copy_released_run("run")
    model_files = read_files(directory / "model")
    config_text = (directory / "config.yaml").read_text()
    shutil.copytree(directory / "model", directory / "model-trained")
    result = run_cli(
        "fit",
        "--config=run/config.yaml",
        f"--data.source={herbarium_directory / 'references.csv'}",
        "--trainer.max_steps=4",
        "--ckpt_path=run/checkpoints/last.ckpt",
    )
    assert result.exit_code == 0, result.stderr
    assert_complete_run(directory)
    assert torch.load("run/checkpoints/last.ckpt", weights_only=True)["global_step"] == 4
    assert '"format": 1' in (directory / "model/recipe.json").read_text()
    assert read_files(directory / "previous/model-1") == model_files
    assert read_files(directory / "previous/model-trained-1") == model_files
    assert (directory / "previous/config-1.yaml").read_text() == config_text


def test_rejected_checkpoint_changes_no_file(run_cli, fit_arguments):
    expected = read_files(copy_released_run("run"))
    result = run_cli(
        *fit_arguments, "--trainer.logger=false", "--ckpt_path=run/checkpoints/last.ckpt"
    )
    assert "checkpoint do not match model.stages (it has the stages whole)" in result.stderr
    assert read_files(Path("run")) == expected


def test_saved_config_writes_only_to_new_directory(run_cli, herbarium_directory):
    expected = read_files(copy_released_run("run"))
    arguments = (
        "fit",
        "--config=run/config.yaml",
        "--data.source",
        herbarium_directory / "references.csv",
    )
    assert run_cli(*arguments).exit_code == 2
    result = run_cli(*arguments, "--trainer.default_root_dir=run/repeat")
    assert result.exit_code == 0, result.stderr
    assert_complete_run("run/repeat")
    shutil.rmtree("run/repeat")
    assert read_files(Path("run")) == expected


def test_evaluation_changes_no_file_of_the_run(run_cli, fit_arguments):
    assert run_cli(*fit_arguments, "--trainer.default_root_dir=run").exit_code == 0
    expected = read_files(Path("run"))
    for subcommand in ("validate", "test", "predict"):
        options = ["--config=run/config.yaml", "--ckpt_path=run/checkpoints/last.ckpt"]
        assert lightning_cli.main([subcommand, *options]) == 0
    files = read_files(Path("run"))
    assert {path: files.get(path) for path in expected} == expected
    assert not Path("run/previous").exists()
    assert Path("run/validate/wandb").is_dir()


def test_config_with_duplicate_key_is_rejected(run_cli, fit_arguments):
    Path("extra.yaml").write_text("trainer:\n  max_steps: 1\n  max_steps: 2\n")
    result = run_cli(*fit_arguments, "--config", "extra.yaml")
    assert result.exit_code == 2
    assert "extra.yaml" in result.stderr
    assert "max_steps" in result.stderr


def test_shipped_directories_are_numbered_while_locked(configs_directory):
    trainers = [
        yaml.safe_load(path.read_text()).get("trainer") for path in configs_directory.glob("*.yaml")
    ]
    directories = {trainer.get("default_root_dir") for trainer in trainers if trainer} - {None}
    assert len(directories) == 4
    for directory in [*directories, "runs/sweep"]:
        with ExitStack() as stack:
            is_explicit = directory == "runs/sweep"  # sweep.yaml gives it as an option
            reserved = [reserve_directory(stack, directory, None, is_explicit) for _ in range(3)]
        assert reserved == [Path(directory + suffix) for suffix in ("", "-2", "-3")]


def test_locked_explicit_directory_is_rejected_except_in_sweep(monkeypatch):
    with ExitStack() as stack:
        reserve_directory(stack, "run")
        with pytest.raises(CongenerError, match="another fit is writing to run"):
            reserve_directory(stack, "run", "run/checkpoints/last.ckpt")
        monkeypatch.setenv("WANDB_SWEEP_ID", "abc")
        assert reserve_directory(stack, "run", is_explicit=True) == Path("run-2")


def test_checkpoint_of_another_run_does_not_unlock_directory():
    copy_released_run("run")
    copy_released_run("other")
    with ExitStack() as stack, pytest.raises(CongenerError, match="output of an earlier fit"):
        reserve_directory(stack, "run", "other/checkpoints/last.ckpt")


def test_requeued_slurm_job_keeps_its_directory(monkeypatch):
    (copy_released_run("run") / "hpc_ckpt_1.ckpt").touch()
    monkeypatch.setenv("SLURM_NTASKS", "1")
    with ExitStack() as stack:
        assert reserve_directory(stack, "run") == Path("run")


def test_python_fit_archives_model_and_excludes_concurrent_fit(herbarium_directory):
    class ConcurrentFit(Callback):
        def on_train_start(self, *_):
            with pytest.raises(CongenerError, match="another fit is writing"):
                fit_in_python(herbarium_directory)

    directory = copy_released_run("run")
    model_files = read_files(directory / "model")
    fit_in_python(herbarium_directory, [ConcurrentFit()])
    assert read_files(directory / "previous/model-1") == model_files
    assert '"format": 1' in (directory / "model/recipe.json").read_text()


def test_python_fit_does_not_overwrite_checkpoint(herbarium_directory):
    expected = read_files(copy_released_run("run"))
    callback = ModelCheckpoint("run/checkpoints", "last", enable_version_counter=False)
    with pytest.raises(CongenerError, match="holds a checkpoint of an earlier fit"):
        fit_in_python(herbarium_directory, [callback])
    assert read_files(Path("run")) == expected


def test_concurrent_fits_get_one_directory_each(start_process, wait_for_process, fit_arguments):
    """One of the two fits has two ranks."""
    expected = read_files(copy_released_run("runs/default"))
    arguments = *fit_arguments, "--trainer.logger=false", "--trainer.accelerator=cpu"
    processes = [
        start_process("lightning", *arguments, f"--trainer.devices={count}") for count in (1, 2)
    ]
    for process in processes:
        wait_for_process(process)
    names = sorted(path.name for path in Path("runs").iterdir())
    assert names == ["default", "default-2", "default-3"]
    assert_complete_run("runs/default-2")
    assert_complete_run("runs/default-3")
    assert read_files(Path("runs/default")) == expected


def test_every_torchrun_node_stops_on_rejected_directory(start_process, fit_arguments):
    copy_released_run("run")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    nodes = [
        start_process(
            "torchrun",
            "--nnodes=2",
            f"--node-rank={node_rank}",
            f"--master-port={port}",
            "-m",
            "congener.lightning_cli",
            *fit_arguments,
            "--trainer.num_nodes=2",
            "--trainer.default_root_dir=run",
            "--trainer.accelerator=cpu",
        )
        for node_rank in (0, 1)
    ]
    for node in nodes:
        assert "run holds the output of an earlier fit" in node.communicate(timeout=600)[0]
        assert node.returncode != 0
