"""Fine-tune a model on a collection's photos, and switch to it if it validates better."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from congener.cli import options
from congener.import_check import require_package

logger = logging.getLogger("congener")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `congener train` to `parser`."""
    options.add_collection_argument(parser, with_device=True)
    parser.add_argument(
        "--preset",
        default="default",
        help="default; fast, for one network; or gpu, for a larger one",
    )
    parser.add_argument("--epochs", type=int, metavar="N", help="how long to train (default: 8)")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="overrides keys of the preset's fit config"
    )


def run(arguments: Namespace) -> int:
    """Run `congener train` with the parsed `arguments`, and return the exit code."""
    require_package("lightning_modules")
    from congener.training import train_collection

    collection = options.open_collection(arguments)
    result = train_collection(
        collection, preset=arguments.preset, config=arguments.config, epochs=arguments.epochs
    )
    print(f"{f'on {result.validation_count:,} held-out photos':<28}{'before':>8}{'after':>8}")
    print(f"{'first candidate correct':<28}{result.before.top1:>8.1%}{result.after.top1:>8.1%}")
    print(f"{'named to species':<28}{result.before.answered:>8.1%}{result.after.answered:>8.1%}")
    if result.is_improved:
        logger.info(f"{arguments.collection} now uses the trained model")
    else:
        logger.info(
            f"validation did not improve, so {arguments.collection} is unchanged; "
            f"the rejected model is in {result.model_directory}"
        )
    return 0
