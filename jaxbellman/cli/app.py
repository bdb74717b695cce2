"""The `jaxbellman` command."""

import sys
from collections.abc import Sequence
from importlib import metadata

import cyclopts

from jaxbellman.cli import evaluate, sweep
from jaxbellman.errors import ConvergenceError, InvalidInputError
from jaxbellman.extras import MissingExtraError

app = cyclopts.App(
    name="jaxbellman",
    help="Evaluate many policies of a finite MDP at many discount factors.",
    version=lambda: metadata.version("jaxbellman"),
)
evaluate.register(app)
sweep.register(app)


def main(arguments: Sequence[str] | None = None) -> None:
    """A user's mistake is one message on standard error and a non-zero exit."""
    try:
        app(arguments)
    except (InvalidInputError, ConvergenceError, MissingExtraError, OSError) as error:
        sys.exit(f"jaxbellman: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
