"""Packages that only some features need."""

import importlib
from typing import Any


class MissingExtraError(ImportError):
    """A feature needs an extra that is not installed."""


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"This needs jaxbellman's '{extra}' extra. To add it: pip install {package}"
        ) from None
