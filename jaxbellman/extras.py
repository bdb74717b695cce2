"""Packages that only some features need."""

import importlib
from typing import Any


class MissingExtraError(ImportError):
    """A feature needs an extra that is not installed."""


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {error.name}. Install jaxbellman's '{extra}' extra: in a clone, "
            f'pip install ".[{extra}]"'
        ) from None
