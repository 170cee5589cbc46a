"""`congener train`, with a small network in place of the default one."""

import shutil

import pytest
import yaml
from pytorch_lightning.callbacks import ModelCheckpoint

from congener import Collection
from congener.training import TrainingResult, ValidationSummary, train_collection
from congener.training_table import split_specimens, write_training_table
from datamodules.herbarium.dataset import draw_herbarium
from datamodules.sources.reader import read_source
from datamodules.sources.table_records import Reading
from retrieval.models.head import find_training_photos

# Too few pixels to tell the drawn species apart, so that any training beats it.
WEAK_RECIPE = """
locator: otsu
views: {whole: {encoder: resnet18.a1_in1k, size: 16}}
search: {shortlist: 77}
"""

pytestmark = pytest.mark.usefixtures("prepare_lightning_cli")


def write_fit_config(path, size):
    view = {"encoder": "resnet18.a1_in1k", "size": size, "layers": 2}
    view |= {"pooling": "first_order", "int8": False}
    twin = {"view": view, "first_trained": "layer4", "second_look_turns": [5]}
    config = {
        "model": {"init_args": {"stages": {"whole": {"init_args": twin}}, "frozen_views": None}},
        "data": {"init_args": {"batches": 2}},
        "trainer": {"max_epochs": 2},
    }
    path.write_text(yaml.safe_dump(config))
    return path


@pytest.fixture(scope="module")
def fit_config_path(tmp_path_factory):
    return write_fit_config(tmp_path_factory.mktemp("train") / "fit.yaml", size=64)


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    draw_herbarium(directory, references=6, queries=1)
    return directory


@pytest.fixture
def weak_collection(photo_directory, tmp_path):
    """72 references, whose originals are in `tmp_path/photos`."""
    shutil.copytree(photo_directory, tmp_path / "photos")
    (tmp_path / "weak.yaml").write_text(WEAK_RECIPE)
    collection = Collection(tmp_path / "leaves.congener")
    collection.add(tmp_path / "photos/references.csv", config=tmp_path / "weak.yaml")
    return collection


def list_trained_ids(collection):
    specimens = collection.specimens()
    recipe = collection.info().model.recipe
    mask = find_training_photos(recipe, [specimen.digest for specimen in specimens])
    return [specimen.id for specimen, is_trained in zip(specimens, mask, strict=True) if is_trained]


def test_train_switches_to_better_model_without_originals(
    run_cli, weak_collection, fit_config_path, photo_directory, tmp_path
):
    shutil.rmtree(tmp_path / "photos")
    result = run_cli("train", weak_collection.path, "--config", fit_config_path)
    assert result.exit_code == 0, result.stderr
    assert "now uses the trained model" in result.stderr
    assert "answer `unknown`" not in result.stderr

    recipe = weak_collection.info().model.recipe
    assert list(recipe.views) == ["whole", "whole_turned"]
    assert recipe.locator == "otsu"
    assert recipe.search == {"shortlist": 77}
    assert len(list_trained_ids(weak_collection)) == 48  # a third is held out
    evaluation = weak_collection.evaluate()
    assert len(evaluation.predictions) == 24
    assert result.stdout.splitlines()[1].endswith(f"{evaluation.metrics['top1']:.1%}")
    predictions = weak_collection.evaluate(photo_directory / "queries.csv").predictions
    assert sum(prediction.is_answer_correct for prediction in predictions) >= 3

    # A later training validates on the photos that this model has not seen.
    split = split_specimens(weak_collection.specimens(), recipe)
    assert {item.id for item in split.validation}.isdisjoint(list_trained_ids(weak_collection))


def test_train_keeps_collection_if_validation_is_worse(
    run_cli, make_collection, photo_directory, tmp_path
):
    path = make_collection(photo_directory / "references.csv")
    revision = Collection(path).revision
    config_path = write_fit_config(tmp_path / "fit.yaml", size=16)
    result = run_cli("train", path, "--config", config_path, "--preset=fast", "--epochs=1")
    assert result.exit_code == 0, result.stderr
    assert "validation did not improve" in result.stderr
    assert Collection(path).revision == revision
    assert list_trained_ids(Collection(path)) == []


def test_interrupted_training_resumes(weak_collection, fit_config_path, monkeypatch):
    save_checkpoint = ModelCheckpoint._save_checkpoint
    saved_steps = []

    def save_then_interrupt(callback, trainer, path):
        save_checkpoint(callback, trainer, path)
        saved_steps.append(trainer.global_step)
        if len(saved_steps) <= 2:  # in the middle, and after the last step
            raise InterruptedError

    monkeypatch.setattr(ModelCheckpoint, "_save_checkpoint", save_then_interrupt)
    revision = weak_collection.revision
    for _ in range(2):
        with pytest.raises(InterruptedError):
            train_collection(weak_collection, config=fit_config_path)
        assert weak_collection.revision == revision
    assert train_collection(weak_collection, config=fit_config_path).is_improved
    assert saved_steps == [2, 4]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ((0.75, 0.8, 0.2), True),
        ((0.75, 0.9, 0.0), False),
        ((0.7, 0.85, 0.3), True),
        ((0.7, 0.8, 0.3), False),
        ((0.65, 0.9, 0.9), False),
    ],
)
def test_improvement_requires_accuracy_and_answers(after, expected, tmp_path):
    before = ValidationSummary(top1=0.7, reciprocal_rank=0.8, answered=0.3)
    assert TrainingResult(60, before, ValidationSummary(*after), tmp_path).is_improved == expected


def test_training_table_keeps_the_hierarchy(collection_path, tmp_path):
    collection = Collection(collection_path)
    table_path = write_training_table(collection, collection.specimens(), tmp_path)
    records = read_source(table_path, Reading(names="plain")).records
    assert len({record.lineage.species for record in records}) == 12
    assert len({record.lineage.genus for record in records}) == 4


def test_train_rejects_too_few_photos(assert_cli_error, collection_path):
    collection = Collection(collection_path)
    collection.remove(collection.specimens()[20:])
    assert "training requires 20 held-out photos" in assert_cli_error("train", collection_path)


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--epochs=0", "epochs must be at least 1, got 0"),
        ("--preset=best", "preset must be one of default, fast, gpu, got 'best'"),
        ("--config=missing.yaml", "config missing.yaml is not a file"),
    ],
)
def test_train_rejects_invalid_options(assert_cli_error, collection_path, option, expected):
    assert expected in assert_cli_error("train", collection_path, option)
