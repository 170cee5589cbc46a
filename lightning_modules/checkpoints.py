"""The model description in a checkpoint, from which the model is rebuilt and exported.

A checkpoint is data: it is unpickled with `weights_only`, and a class name in it only selects
among the subclasses of `Twin` or `Fusion` that are already imported.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from pickle import UnpicklingError
from typing import IO, Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from datamodules.errors import CongenerError
from lightning_modules.fusions import Fusion
from retrieval.config.presets import PRESETS
from retrieval.config.recipe import Recipe, ViewConfig
from retrieval.models.weights import compute_fingerprint
from retrieval.siamese import metric_head, projection  # noqa: F401 (define subclasses of Twin)
from retrieval.siamese.export import export_model
from retrieval.siamese.fine_tuning import FineTuned
from retrieval.siamese.twins import Twin, build_learned_views, parse_view

Checkpoint: TypeAlias = dict[str, Any]
_T = TypeVar("_T")

MODEL_KEY = "congener"  # the checkpoint key of the description; release 0.2.0 wrote none
_FORMAT = 2
# The fields of a view that determine its features, given the pretrained weights.
_FEATURE_FIELDS = ("size", "layers", "planes", "pooling", "part", "zoom", "turns")


def export_checkpoint(checkpoint_path: str | Path, output_directory: str | Path) -> None:
    """Write the weights of a checkpoint as a model directory for `congener add --model`.

    Args:
        checkpoint_path: A checkpoint of a `SiameseLightningModule`. No photo or config is needed.
        output_directory: The model directory. An existing one is moved to `previous/` beside it.

    Raises:
        CongenerError: The checkpoint is invalid, has non-finite weights or is from release 0.2.0.
    """
    checkpoint = read_checkpoint(checkpoint_path)
    with report_invalid_checkpoint(checkpoint_path):
        description = checkpoint[MODEL_KEY]
        stages = build_stages(checkpoint)
        restore_stages(stages, checkpoint)
        views = build_learned_views(stages) | get_frozen_views(checkpoint)
        recipe = replace(PRESETS["default"], locator=description["locator"], views=views)
        recipe = replace(recipe, **description["recipe_settings"])
        training_digests = get_training_digests(checkpoint)
    if not all(tensor.isfinite().all() for tensor in checkpoint["state_dict"].values()):
        raise CongenerError(
            f"checkpoint {checkpoint_path} has NaN or infinite weights: "
            "train again with a lower learning rate"
        )
    Path(output_directory).parent.mkdir(parents=True, exist_ok=True)
    export_model(Path(output_directory), recipe, stages, training_digests)


def read_checkpoint(
    path: str | Path | IO[bytes], map_location: Any = "cpu", weights_only: bool = True
) -> Checkpoint:
    """Read a checkpoint that describes its model.

    Args:
        path: The file.
        map_location: As for `torch.load`.
        weights_only: As for `torch.load`. False runs any code in the file.

    Returns:
        The checkpoint.

    Raises:
        CongenerError: The file is unreadable, is not a checkpoint, or has no description.
    """
    try:
        checkpoint = torch.load(path, map_location=map_location, weights_only=weights_only)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise CongenerError(
            f"cannot read checkpoint {path} ({error.strerror}): give a .ckpt file"
        ) from error
    except (UnpicklingError, EOFError, OSError, RuntimeError, LookupError, ValueError) as error:
        raise _create_invalid_error(path) from error
    with report_invalid_checkpoint(path):
        if not isinstance(checkpoint, dict) or not any(
            name.startswith("twins.") for name in checkpoint["state_dict"]
        ):
            raise _create_invalid_error(path)
        if MODEL_KEY not in checkpoint:
            raise CongenerError(
                f"checkpoint {path} is from release 0.2.0, and needs its run's config.yaml and "
                "training photos: use the run's model directory, or write a complete checkpoint "
                f"and model in one more step, with `lightning fit --config RUN/config.yaml "
                f"--ckpt_path {path} --trainer.max_steps {checkpoint['global_step'] + 1}`"
            )
        _check_format(checkpoint)
    return checkpoint


@contextmanager
def report_invalid_checkpoint(path: object) -> Iterator[None]:
    """Convert the errors of a missing key or a wrong type in a checkpoint to `CongenerError`.

    Args:
        path: The checkpoint, for the message.
    """
    try:
        yield
    except CongenerError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _create_invalid_error(path) from error


def describe_model(
    stages: Mapping[str, Twin], recipe: Recipe, fusion: Fusion, training_digests: Sequence[str]
) -> dict[str, Any]:
    """Collect what rebuilds a model, apart from its trainable and pretrained parameters.

    Args:
        stages: The twins, by stage name.
        recipe: The untrained recipe, with the locator and any frozen views.
        fusion: The model's fusion.
        training_digests: The digests of the training photos.

    Returns:
        Tensors and plain values, to store under `MODEL_KEY`.
    """
    stage_descriptions = {}
    for stage, twin in stages.items():
        fixed_state = twin.get_fixed_state()
        stage_descriptions[stage] = {
            **_describe_object(twin),
            "view": asdict(twin.view),
            "fingerprint": compute_fingerprint(twin.view),
            "fixed_state": {name: tensor.cpu() for name, tensor in fixed_state.items()},
        }
    return {
        "format": _FORMAT,
        "stages": stage_descriptions,
        "locator": recipe.locator,
        "frozen_views": {
            name: asdict(view) for name, view in recipe.views.items() if name not in stages
        },
        "fusion": _describe_object(fusion),
        "recipe_settings": fusion.get_recipe_settings(),
        "training_digests": " ".join(training_digests),  # a long list is slow to unpickle
    }


def get_training_digests(checkpoint: Checkpoint) -> list[str]:
    """Return the digests of the photos that a checkpoint was trained on.

    Args:
        checkpoint: A checkpoint with a description.

    Returns:
        The digests, in hexadecimal.
    """
    return str(checkpoint[MODEL_KEY]["training_digests"]).split()


def get_frozen_views(checkpoint: Checkpoint) -> dict[str, ViewConfig]:
    """Return the untrained views of a checkpoint's model.

    Args:
        checkpoint: A checkpoint with a description.

    Returns:
        The views by name.
    """
    views = checkpoint[MODEL_KEY].get("frozen_views", {})
    return {name: parse_view(view) for name, view in views.items()}


def build_stages(checkpoint: Checkpoint) -> dict[str, Twin]:
    """Construct the twins of a checkpoint. `restore_stages` loads their weights.

    Args:
        checkpoint: A result of `read_checkpoint`.

    Returns:
        The twins, by stage name.
    """
    return {
        stage: _build_object(Twin, description, "stages", view=parse_view(description["view"]))  # type: ignore[type-abstract]
        for stage, description in checkpoint[MODEL_KEY]["stages"].items()
    }


def build_fusion(checkpoint: Checkpoint) -> Fusion:
    """Construct the fusion of a checkpoint.

    Args:
        checkpoint: A result of `read_checkpoint`.

    Returns:
        The fusion.
    """
    return _build_object(Fusion, checkpoint[MODEL_KEY]["fusion"], "fusion")  # type: ignore[type-abstract]


def restore_stages(stages: Mapping[str, Twin], checkpoint: Checkpoint) -> None:
    """Load a checkpoint into twins.

    Args:
        stages: The twins, by stage name. For a checkpoint without a description, they must be
            initialized from the training photos of its run.
        checkpoint: The checkpoint. Parameters that release 0.2.0 saved but never used are removed.

    Raises:
        CongenerError: The checkpoint belongs to other stages or other pretrained weights.
    """
    if MODEL_KEY in checkpoint:
        _check_format(checkpoint)
        descriptions = checkpoint[MODEL_KEY]["stages"]
        for stage in stages.keys() & descriptions.keys():
            _check_view(stage, stages[stage], descriptions[stage])
    else:
        descriptions = {stage: {"fixed_state": {}} for stage in stages}
        _remove_unused_parameters(stages, checkpoint)

    state = checkpoint["state_dict"]
    saved_stages = {name.split(".")[1] for name in state if name.startswith("twins.")}
    if saved_stages != stages.keys():
        raise create_mismatch_error(f"it has the stages {', '.join(sorted(saved_stages))}")
    for stage, twin in stages.items():
        trainable = select_by_prefix(state, f"twins.{stage}.")
        try:
            twin.restore_state(trainable, descriptions[stage]["fixed_state"])
        except (RuntimeError, KeyError) as error:
            raise create_mismatch_error(f"stage {stage} has other tensors") from error
        expected_names = {name for name, tensor in twin.named_parameters() if tensor.requires_grad}
        if trainable.keys() != expected_names or not twin.is_initialized:
            raise create_mismatch_error(f"stage {stage} has other trainable parameters")


def select_by_prefix(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Select the tensors of a submodule.

    Args:
        state: Tensors by name.
        prefix: The name of the submodule, with its final period.

    Returns:
        Its tensors, by name without `prefix`.
    """
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in state.items()
        if name.startswith(prefix)
    }


def create_mismatch_error(difference: str) -> CongenerError:
    """Create the error for a checkpoint of another model.

    Args:
        difference: What differs.

    Returns:
        The error to raise.
    """
    return CongenerError(
        f"the parameters in the checkpoint do not match model.stages ({difference}): "
        "give its run's config.yaml"
    )


def _create_invalid_error(path: object) -> CongenerError:
    return CongenerError(
        f"{path} is damaged or is not a checkpoint that `fit` wrote: "
        "give a file such as RUN/checkpoints/last.ckpt"
    )


def _check_format(checkpoint: Checkpoint) -> None:
    version = checkpoint[MODEL_KEY]["format"]
    if version > _FORMAT:
        raise CongenerError(
            f"the checkpoint has format {version}, but this release reads formats up to "
            f"{_FORMAT}: upgrade congener"
        )


def _check_view(stage: str, twin: Twin, description: Mapping[str, Any]) -> None:
    saved_view = parse_view(description["view"])
    for field in _FEATURE_FIELDS:
        saved_value = getattr(saved_view, field)
        if saved_value != getattr(parse_view(asdict(twin.view)), field):
            raise create_mismatch_error(f"stage {stage} was trained with {field}={saved_value}")
    if description["fingerprint"] != compute_fingerprint(twin.view):
        raise create_mismatch_error(
            f"stage {stage} was trained on other pretrained weights than "
            f"{twin.view.weights or twin.view.encoder} now has"
        )


def _remove_unused_parameters(stages: Mapping[str, Twin], checkpoint: Checkpoint) -> None:
    """Migrate from 0.2.0, whose one parameter group has the order of the `state_dict`."""
    unused_names = {
        f"twins.{stage}.{name}"
        for stage, twin in stages.items()
        if isinstance(twin, FineTuned)
        for name in twin.unused_parameter_names
    }
    state = checkpoint["state_dict"]
    if unused_names.isdisjoint(state):
        return
    used_indices = [index for index, name in enumerate(state) if name not in unused_names]
    for optimizer_state in checkpoint.get("optimizer_states", []):
        optimizer_state["param_groups"][0]["params"] = used_indices
    checkpoint["state_dict"] = {name: state[name] for name in state if name not in unused_names}


def _get_class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _list_parameter_names(cls: type) -> list[str]:
    """List a constructor's parameters. With `**kwargs`, those of its base class follow."""
    names = []
    for base_class in cls.__mro__[:-1]:
        if "__init__" not in vars(base_class):
            continue
        specification = inspect.getfullargspec(vars(base_class)["__init__"])
        names += specification.args[1:] + specification.kwonlyargs
        if not specification.varkw:
            break
    return names


def _is_plain_value(value: object) -> bool:
    if type(value) is dict:
        return all(map(_is_plain_value, value.items()))
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain_value, value))
    return value is None or type(value) in (bool, int, float, str)


def _describe_object(instance: object) -> dict[str, Any]:
    """Return the class and the constructor arguments, which are None if they cannot be stored."""
    names = [name for name in _list_parameter_names(type(instance)) if name != "view"]
    arguments = {name: getattr(instance, name, NotImplemented) for name in names}
    return {
        "class_path": _get_class_path(type(instance)),
        "init_args": arguments if _is_plain_value(arguments) else None,
    }


def _walk_subclasses(base_class: type[_T]) -> Iterator[type[_T]]:
    for subclass in base_class.__subclasses__():
        yield subclass
        yield from _walk_subclasses(subclass)


def _build_object(
    base_class: type[_T], description: Mapping[str, Any], keyword: str, **known_arguments: Any
) -> _T:
    class_path = description["class_path"]
    classes = {_get_class_path(subclass): subclass for subclass in _walk_subclasses(base_class)}
    if class_path not in classes:
        raise CongenerError(
            f"the checkpoint names the class {class_path!r}, which is not an imported subclass of "
            f"{base_class.__name__}: if you trust it, import it in a script before loading"
        )
    if description["init_args"] is None:
        raise CongenerError(
            f"the checkpoint lacks the arguments of {class_path}, which does not keep them as "
            f"plain attributes of the same names: pass {keyword}= to load_from_checkpoint"
        )
    names = _list_parameter_names(classes[class_path])
    arguments = {name: value for name, value in known_arguments.items() if name in names}
    return classes[class_path](**description["init_args"], **arguments)
