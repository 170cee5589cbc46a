"""configs/default.yaml, with small networks in place of its views."""

import csv

import numpy as np
import pytest
import yaml

from congener import Collection
from datamodules.splits import Split
from lightning_modules.checkpoints import export_checkpoint
from retrieval.config.presets import choose_recipe
from retrieval.models.weights import resolve_model
from tests.paths import CONFIGS_DIRECTORY

RESNET = "resnet18.a1_in1k"

pytestmark = pytest.mark.usefixtures("prepare_lightning_cli")


@pytest.fixture(scope="module")
def fit_default(run_cli, herbarium_directory, tmp_path_factory, get_csv_logger_arguments):
    config = yaml.safe_load((CONFIGS_DIRECTORY / "default.yaml").read_text())
    model = config["model"]["init_args"]
    model["locator"] = "otsu"
    model["stages"]["whole"]["init_args"] |= {
        "view": {"encoder": RESNET, "size": 32, "layers": 2},
        "first_trained": "layer3",
    }
    model["frozen_views"] = {"large": {"encoder": RESNET, "size": 48, "second_look": True}}
    config["trainer"] |= {"max_epochs": 3, "enable_progress_bar": False}
    config_path = tmp_path_factory.mktemp("config") / "default.yaml"
    config_path.write_text(yaml.safe_dump(config, sort_keys=False))

    def run_fit(*arguments):
        directory = tmp_path_factory.mktemp("default")
        result = run_cli(
            "fit",
            f"--config={config_path}",
            f"--data.source={herbarium_directory / 'references.csv'}",
            f"--trainer.default_root_dir={directory}",
            *get_csv_logger_arguments(directory),
            *arguments,
        )
        assert result.exit_code == 0, result.stderr
        return directory, result

    return run_fit


@pytest.fixture(scope="module")
def default_run_directory(fit_default):
    return fit_default("--model.orientation=any")[0]


@pytest.fixture(scope="module")
def trained_model_directory(default_run_directory):
    return max(default_run_directory.glob("model*"))  # model-trained, if validation fell


def test_collection_computes_the_embeddings_of_the_checkpoint(
    run_cli, default_run_directory, trained_model_directory, herbarium_directory, tmp_path
):
    result = run_cli(
        "predict",
        f"--config={default_run_directory / 'config.yaml'}",
        f"--ckpt_path={default_run_directory / 'checkpoints/last.ckpt'}",
        f"--trainer.default_root_dir={tmp_path}",
    )
    assert result.exit_code == 0, result.stderr
    expected = np.load(tmp_path / "embeddings.npz")["embeddings.whole"]
    collection = Collection(tmp_path / "leaves.congener")
    collection.add(herbarium_directory / "references.csv", model=trained_model_directory)
    # The margin covers a CPU that computes in bfloat16.
    errors = np.abs(collection.codes(view="whole.learned") - expected).sum(1)
    assert errors.max() < 0.1 * np.abs(expected).sum(1).min()

    # Four photos a species are enough for thresholds.
    assert collection.prepare_classifier().abstention.is_calibrated
    with (default_run_directory / "split.csv").open() as stream:
        validation_count = [row["split"] for row in csv.DictReader(stream)].count("validation")
    assert len(collection.evaluate().predictions) == validation_count == 24


def test_checkpoint_exports_the_same_model(
    default_run_directory, trained_model_directory, tmp_path
):
    export_checkpoint(default_run_directory / "checkpoints/last.ckpt", tmp_path / "model")
    recipe = choose_recipe(model=tmp_path / "model")
    assert {name: view.turns for name, view in recipe.views.items()} == {
        "whole": (0,),
        "whole_turned": (2, 5, 7),
        "large": (0,),
    }
    assert recipe.views["large"].weights is None
    expected = resolve_model(choose_recipe(model=trained_model_directory))
    assert resolve_model(recipe).identity == expected.identity


def test_upright_fit_only_mirrors_and_warns_without_validation_photos(fit_default):
    directory, result = fit_default(
        "--model.orientation=upright", "--data.split.share=0", "--trainer.max_steps=1"
    )
    assert choose_recipe(model=directory / "model").views["whole_turned"].turns == (4,)
    assert "0 held-out photos set no thresholds" in result.stderr


@pytest.mark.parametrize(
    ("species_count", "expected"), [(4, 8), (5, 20), (6, 24), (15, 30), (25, 50), (100, 100)]
)
def test_split_holds_out_enough_photos_for_thresholds(species_count, expected):
    species = [f"species {index // 6}" for index in range(6 * species_count)]
    mask = Split(least=50).select_validation_rows(species, np.arange(len(species)), seed=0)
    assert mask.sum() == expected
