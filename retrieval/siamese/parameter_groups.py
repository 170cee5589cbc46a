"""Learning rates: parameter groups that are selected by name, layer-wise decay and a schedule."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from timm.models import group_parameters
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from datamodules.errors import CongenerError
from retrieval.models.encoder import Encoder

_MAX_LISTED_NAMES = 6


@dataclass(frozen=True)
class ParameterGroup:
    """Optimizer settings for some parameters. A parameter belongs to the first group that matches.

    Args:
        pattern: A glob of parameter names, such as `twins.whole.encoder.*` or `*.bias`.
        lr: The learning rate. By default, the optimizer's.
        weight_decay: The weight decay. By default, the optimizer's.
        layer_decay: The factor between the learning rate of an encoder's block and that of the
            next. The last block of the group has `lr`.
        options: Other settings of the optimizer, such as `momentum`.
    """

    pattern: str
    lr: float | None = None
    weight_decay: float | None = None
    layer_decay: float = 1.0
    options: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, value in {"lr": self.lr, "weight_decay": self.weight_decay}.items():
            if value is not None and not value >= 0:
                raise CongenerError(f"ParameterGroup.{name} must be at least 0, got {value}")
        if not 0 < self.layer_decay <= 1:
            raise CongenerError(
                f"ParameterGroup.layer_decay must be over 0 and at most 1, got {self.layer_decay}"
            )

    def get_settings(self) -> dict[str, Any]:
        """Return the optimizer settings that this group overrides."""
        settings = {"lr": self.lr, "weight_decay": self.weight_decay, **(self.options or {})}
        return {name: value for name, value in settings.items() if value is not None}


def create_optimizer(
    module: nn.Module, groups: Sequence[ParameterGroup], factory: Callable[[Any], Optimizer]
) -> Optimizer:
    """Create the optimizer of a module's trainable parameters.

    Args:
        module: The module whose parameter names the groups match.
        groups: The groups. Parameters that match none have the optimizer's settings.
        factory: Takes parameters or parameter groups, as an optimizer's constructor does.

    Returns:
        The optimizer.

    Raises:
        CongenerError: A group matches no parameter, or has a setting that the optimizer lacks.
    """
    remaining = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
    if not groups:
        return factory(list(remaining.values()))
    optimizer_groups = []
    lr_factors = []
    for group in groups:
        names = [name for name in remaining if fnmatchcase(name, group.pattern)]
        if not names:
            examples = list(remaining)[:: len(remaining) // _MAX_LISTED_NAMES + 1]
            raise CongenerError(
                f"model.parameter_groups: the pattern {group.pattern!r} matches no trainable "
                f"parameter that earlier groups left; those include: {', '.join(examples)}"
            )
        for depth, layer_names in sorted(_group_by_depth(module, names, group).items()):
            parameters = [remaining.pop(name) for name in layer_names]
            optimizer_groups.append({**group.get_settings(), "params": parameters})
            lr_factors.append(group.layer_decay**depth)
    if remaining:
        optimizer_groups.append({"params": list(remaining.values())})
        lr_factors.append(1.0)

    optimizer = factory(optimizer_groups)
    for group in groups:
        if unknown_names := sorted(group.get_settings().keys() - optimizer.defaults.keys()):
            raise CongenerError(
                f"model.parameter_groups: {type(optimizer).__name__} has no setting "
                f"{unknown_names[0]!r}; give {', '.join(optimizer.defaults)}"
            )
    for optimizer_group, factor in zip(optimizer.param_groups, lr_factors, strict=True):
        optimizer_group["lr"] *= factor
    return optimizer


def create_cosine_scheduler(optimizer: Optimizer, step_count: float, warmup: float) -> LambdaLR:
    """Create a schedule with a linear warm-up and a cosine decay to 0.

    Its state omits `step_count`, so a fit that is resumed with more steps goes on learning.

    Args:
        optimizer: The optimizer, with the peak learning rates.
        step_count: The number of steps of the whole fit.
        warmup: The fraction of those over which the rate rises.

    Returns:
        The scheduler, to be stepped after each optimizer step.

    Raises:
        CongenerError: `step_count` is unlimited.
    """
    if not 0 <= step_count < math.inf:
        raise CongenerError("model.warmup needs a limit: give trainer.max_epochs or max_steps")

    def compute_factor(step: int) -> float:
        rise = min((step + 1) / max(warmup * step_count, 1), 1)
        return rise * (1 + math.cos(math.pi * step / max(step_count, 1))) / 2

    return LambdaLR(optimizer, compute_factor)


def _group_by_depth(
    module: nn.Module, names: Sequence[str], group: ParameterGroup
) -> dict[int, list[str]]:
    """Group names by the number of later blocks, among `names`, in the same encoder."""
    if group.layer_decay == 1:
        return {0: list(names)}
    depths: dict[str, int] = {}
    for prefix, encoder in module.named_modules():
        if not (isinstance(encoder, Encoder) and hasattr(encoder.backbone, "group_matcher")):
            continue
        backbone = encoder.backbone
        all_blocks: Any = group_parameters(backbone, backbone.group_matcher(), reverse=True)
        blocks = {f"{prefix}.backbone.{name}": block for name, block in all_blocks.items()}
        blocks = {name: blocks[name] for name in names if name in blocks}
        last_to_first = sorted(set(blocks.values()), reverse=True)
        depths |= {name: last_to_first.index(block) for name, block in blocks.items()}
    if not depths:
        raise CongenerError(
            f"model.parameter_groups: layer_decay is {group.layer_decay}, but {group.pattern!r} "
            "matches no parameter of a timm encoder: remove it, or use a FineTuned stage"
        )
    names_by_depth = defaultdict(list)
    for name in names:
        names_by_depth[depths.get(name, 0)].append(name)
    return names_by_depth
