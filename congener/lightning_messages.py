"""Suppression of the messages of Lightning that a user of the `lightning` command cannot act on."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Their INFO level has banners and advertisements.
_LOGGER_NAMES = ("pytorch_lightning", "lightning_fabric")
_IGNORED_WARNINGS = (
    r".*LeafSpec.* is deprecated",  # Lightning's own use of torch
    r"The '\w+' does not have many workers",  # batches are indices or cached tensors
    r"Found \d+ module\(s\) in eval mode",  # frozen layers and BatchNorm
    r"Checkpoint directory .* exists and is not empty",  # `PrepareRunDirectory` checks it
    r"The number of training batches .* is smaller than",  # steps are counted across epochs
    r"LightningCLI's args parameter",  # `train` and `reproduce` build the arguments
    r"The `srun` command is available",  # `select_process_layout` handles its absence
    r"Using `DistributedSampler` with the dataloaders",  # ours repeats no item
)


@contextmanager
def suppress_lightning_messages() -> Iterator[None]:
    """Hide Lightning's banners and inapplicable warnings within the block. Others still appear."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGER_NAMES):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        stack.enter_context(warnings.catch_warnings())
        for pattern in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        yield
