"""The methods of fusing the stages' scores, as classes that a config names in `model.fusion`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

from datamodules.errors import CongenerError
from retrieval.classification.fusion import FusionRule
from retrieval.config.presets import PRESETS
from retrieval.config.recipe import Recipe

_DEFAULT_UNSURE_BELOW = PRESETS["default"].unsure_below


class Fusion(ABC):
    """The base class of `model.fusion`: recipe settings, and optionally a custom rule."""

    @abstractmethod
    def get_recipe_settings(self) -> dict[str, Any]:
        """Return the recipe fields that this fusion sets, by name."""

    def rule(self, fitted_rule: FusionRule) -> FusionRule:
        """Choose the rule for validation and `lightning test`. Override this to try another.

        Args:
            fitted_rule: The rule that calibration fitted under this fusion's recipe settings.

        Returns:
            The rule to score with: by default, `fitted_rule`. An exported model does not keep it.
        """
        return fitted_rule

    def apply_to_recipe(self, recipe: Recipe) -> Recipe:
        """Apply this fusion's settings.

        Args:
            recipe: The base recipe.

        Returns:
            A copy of `recipe` with the settings.

        Raises:
            CongenerError: The settings are invalid for `recipe`.
        """
        try:
            return replace(recipe, **self.get_recipe_settings())
        except ValueError as error:
            raise CongenerError(f"model.fusion: {error}") from error


class Calibrated(Fusion):
    """A softmax over the stages' scores, with weights fitted on photos held out from training.

    Args:
        unsure_below: The probability threshold below which stage two of the cascade runs.
    """

    def __init__(self, unsure_below: float = _DEFAULT_UNSURE_BELOW) -> None:
        self.unsure_below = unsure_below

    def get_recipe_settings(self) -> dict[str, Any]:
        """Return the recipe fields for calibrated fusion."""
        return {"fusion": "calibrated", "unsure_below": self.unsure_below}


class Vote(Fusion):
    """Eq. 3: the first stage votes for genera, and the last stage scores their species.

    Args:
        k: The number of nearest references that vote.
        voters: The maximum number of votes for one genus. By default, there is no limit.
    """

    def __init__(self, k: int = Recipe.k, voters: int | None = None) -> None:
        self.k = k
        self.voters = voters

    def get_recipe_settings(self) -> dict[str, Any]:
        """Return the recipe fields for voting."""
        return {"fusion": "vote", "k": self.k, "voters": self.voters}
