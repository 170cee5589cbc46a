"""The recipe: how a collection turns photos into embeddings, and embeddings into scores.

Collections store these dataclasses as JSON, and config files use their field names as keys.
"""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

DINO_SMALL = "vit_small_patch14_reg4_dinov2.lvd142m"
DINO_BASE = "vit_base_patch14_reg4_dinov2.lvd142m"
CONVNEXT = "convnext_tiny.fb_in22k"
RESNET = "resnet18.a1_in1k"
HUB_PREFIX = "hf-hub:"
MIN_VIEW_SIZE_PIXELS = 16

Locator: TypeAlias = Literal["auto", "attention", "otsu", "none"]

_LOCALIZER_KEY = "(finder)"  # stored as a key of the fingerprints and revisions


def is_timm_id(encoder: str) -> bool:
    """Check whether an encoder name has the form of a timm id, such as `resnet18.a1_in1k`.

    Args:
        encoder: A value of `EncoderConfig.encoder`.

    Returns:
        True for a bare name, whether or not timm knows it.
    """
    return re.fullmatch(r"[\w.-]+", encoder) is not None


def is_local_encoder(encoder: str) -> bool:
    """Check whether an encoder name is the path of a model directory.

    Args:
        encoder: A value of `EncoderConfig.encoder`.

    Returns:
        True if it is neither a timm id nor a hub repository. The path need not exist.
    """
    return not (is_timm_id(encoder) or encoder.startswith(HUB_PREFIX))


@dataclass(frozen=True)
class EncoderConfig:
    """A pretrained backbone, its input size and the features to take from it.

    Attributes:
        encoder: A timm id, `hf-hub:owner/name`, or a timm or OpenCLIP directory.
        weights: A safetensors file that replaces the pretrained weights.
        size: The side of the square input, in pixels.
        layers: How many depths are pooled. With 0, only the backbone's embedding is used.
        planes: The depth whose feature map is returned, if any.
        revision: The hub commit, branch or tag.
        pooling: With `second_order`, a ConvNeXt also returns the covariance of its features.
        int8: Whether linear layers may be quantized to 8 bits on a CPU where that is faster.
    """

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    encoder: str = DINO_SMALL
    weights: str | None = None
    size: int = 224
    layers: int = 0
    planes: int | None = None
    revision: str | None = field(default=None, kw_only=True)
    pooling: Literal["first_order", "second_order"] = field(default="first_order", kw_only=True)
    int8: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class ViewConfig(EncoderConfig):
    """A crop of the photo, the encoder that embeds it, and the metric for its embeddings.

    Attributes:
        part: The crop: the record's `frame`, the `whole` specimen, or a square around the
            specimen's center (`close`) or attention peak (`focus`).
        zoom: The side of a close or focus crop, as a fraction of the specimen's size.
        turns: The rotations that embeddings are averaged over, in quarter turns. 4 to 7 mirror
            the crop first.
        metric: Linear discriminant analysis, or the ℓ1 distance.
        second_look: Whether the view belongs to stage two of the cascade, which runs only on
            low-confidence queries.
        head: A safetensors file with a trained α, an optional projection, and the digests of the
            training photos. LDA scores the head's input.
        bias: The trained b of the ℓ1 metric.
    """

    part: Literal["frame", "whole", "close", "focus"] = "whole"
    zoom: float = 0.6
    turns: tuple[int, ...] = (0,)
    metric: Literal["discriminant", "l1"] = "discriminant"
    second_look: bool = False
    head: str | None = None
    bias: float | None = None

    @property
    def is_partial(self) -> bool:
        """Whether the crop is a square within the specimen, whose size `zoom` sets."""
        return self.part in ("close", "focus")


@dataclass(frozen=True)
class Recipe:
    """The localizer, views and fusion of a collection. The presets override some defaults.

    Attributes:
        locator: The method that localizes the specimen in a photo. `auto` models the background
            where it is plain, and uses attention elsewhere.
        finder: The ViT of the attention localizer.
        views: The views by name. The first must belong to stage one of the cascade.
        fusion: How the views' similarities are combined.
        unsure_below: For calibrated fusion, the probability below which stage two runs.
        k: For the vote, how many of the nearest references vote for their genus.
        voters: For the vote, how many references of one genus may vote. None is no limit.
        search: The keys that differ from the default `SearchConfig`.
    """

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    locator: Locator = "auto"
    finder: EncoderConfig = field(default=EncoderConfig(size=112, planes=10))
    views: dict[str, ViewConfig] = field(
        default_factory=lambda: {
            "whole": ViewConfig(CONVNEXT, size=160, layers=3, pooling="second_order", int8=True),
            "close": ViewConfig(
                DINO_SMALL, size=154, layers=4, part="close", zoom=0.85, second_look=True, int8=True
            ),
            "large": ViewConfig(
                CONVNEXT,
                size=224,
                layers=3,
                pooling="second_order",
                turns=(4,),
                second_look=True,
                int8=True,
            ),
        }
    )
    fusion: Literal["calibrated", "vote"] = "calibrated"
    unsure_below: float = 0.8
    k: int = 30
    voters: int | None = None
    search: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.views:
            raise ValueError("views must have at least one view, got none")
        first_name = next(iter(self.views))
        if self.views[first_name].second_look:
            raise ValueError(
                f"views.{first_name}.second_look must be false in the first view, got true"
            )
        for name, view in self.views.items():
            _check_view(name, view)
            if self.fusion == "vote" and view.second_look:
                raise ValueError(
                    f"views.{name}.second_look must be false with fusion: vote, got true; "
                    "use a model whose views have no second look"
                )
        if self.k < 1:
            raise ValueError(f"k must be at least 1, got {self.k}")
        if self.voters is not None and self.voters < 1:
            raise ValueError(f"voters must be at least 1, got {self.voters}")

    @property
    def uses_finder(self) -> bool:
        """Whether the locator may run `finder`."""
        return self.locator in ("auto", "attention")

    def get_encoders(self) -> dict[str, EncoderConfig]:
        """Return every encoder that the recipe runs, by name: the views, then the localizer."""
        encoders: dict[str, EncoderConfig] = dict(self.views)
        if self.uses_finder:
            encoders[_LOCALIZER_KEY] = self.finder
        return encoders

    def list_stage_views(self, stage_two: bool) -> list[str]:
        """List the views of one stage of the cascade.

        Args:
            stage_two: True for stage two, False for stage one.

        Returns:
            The view names, in recipe order.
        """
        return [name for name, view in self.views.items() if view.second_look == stage_two]


def _check_view(name: str, view: ViewConfig) -> None:
    if not name.isidentifier():
        raise ValueError(f"a name in views may have only letters, digits and _, got {name!r}")
    if view.size < MIN_VIEW_SIZE_PIXELS:
        raise ValueError(
            f"views.{name}.size must be at least {MIN_VIEW_SIZE_PIXELS}, got {view.size}"
        )
    if view.zoom <= 0:
        raise ValueError(f"views.{name}.zoom must be positive, got {view.zoom}")
    if view.layers < 0:
        raise ValueError(f"views.{name}.layers must be at least 0, got {view.layers}")
    if not view.turns:
        raise ValueError(f"views.{name}.turns must have at least one rotation, got none; use [0]")
    if view.head and view.metric != "l1" and not view.weights:
        raise ValueError(
            f"views.{name}.metric must be l1 with a trained head on pretrained weights, "
            f"got {view.metric}"
        )


def _serialize_for_identity(config: EncoderConfig) -> str:
    """Return the text that a model id hashes for one encoder, without any path.

    Stored ids depend on it, so it must never change, whatever the classes are called.
    """
    fields = (
        f"encoder='', weights=None, size={config.size!r}, layers={config.layers!r}, "
        f"planes={config.planes!r}"
    )
    if config.pooling != "first_order":
        fields += f", pooling={config.pooling!r}"
    if not isinstance(config, ViewConfig):
        return f"Network({fields})"
    return (
        f"View({fields}, part={config.part!r}, zoom={config.zoom!r}, turns={config.turns!r}, "
        f"metric={config.metric!r}, second_look={config.second_look!r}, head=None, "
        f"bias={config.bias!r})"
    )


@dataclass(frozen=True)
class ModelSpec:
    """A recipe and the exact weights that it ran with.

    Attributes:
        recipe: The recipe.
        fingerprints: Hashes of the weights, by the names of `Recipe.get_encoders`.
        revisions: Hub commits by the same names, for encoders that come from the hub.
    """

    recipe: Recipe
    fingerprints: dict[str, str]
    revisions: dict[str, str] = field(default_factory=dict)

    @property
    def identity(self) -> str:
        """The model id. Models with equal ids give compatible embeddings, whatever their paths."""
        encoders = ", ".join(
            f"({name!r}, ({self.fingerprints[name]!r}, {_serialize_for_identity(config)}))"
            for name, config in sorted(self.recipe.get_encoders().items())
        )
        text = f"({self.recipe.locator!r}, [{encoders}])"
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def __str__(self) -> str:
        encoders = dict.fromkeys(
            "local model" if is_local_encoder(view.encoder) else view.encoder
            for view in self.recipe.views.values()
        )
        return f"{' + '.join(encoders)} ({self.identity})"

    def to_json(self) -> str:
        """Serialize the model for `from_json`."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> ModelSpec:
        """Deserialize a model.

        Args:
            text: The output of `to_json`, from this release or an earlier one.

        Returns:
            The model. Its weights are neither loaded nor verified.
        """
        stored: dict[str, Any] = json.loads(text)
        recipe = stored["recipe"]
        recipe["finder"] = EncoderConfig(**recipe["finder"])
        recipe["views"] = {
            name: ViewConfig(**view | {"turns": tuple(view["turns"])})
            for name, view in recipe["views"].items()
        }
        return cls(
            recipe=Recipe(**recipe),
            fingerprints=stored["fingerprints"],
            revisions=stored.get("revisions", {}),
        )
