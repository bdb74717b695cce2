"""The evaluate command."""

import cyclopts


def register(app: cyclopts.App) -> None:
    """Add the command."""
