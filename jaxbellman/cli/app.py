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
    except (InvalidInputError, MissingExtraError) as error:
        sys.exit(f"jaxbellman: {error}")
    except ConvergenceError as error:  # without its last sentence, if that is advice for Python
        sys.exit(f"jaxbellman: {str(error).partition('throw=False')[0].rstrip()}")
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else error
        sys.exit(f"jaxbellman: {problem}")
    except KeyboardInterrupt:
        sys.exit(130)
