"""How much memory a job may take."""

from typing import Any

import psutil

from jaxbellman.errors import InvalidInputError

_ALWAYS_FITS = 1 << 26


def free_bytes(device: Any = None) -> int:
    """Free memory on an accelerator, or on the host for a CPU device or none."""
    statistics = device.memory_stats() if device is not None else None
    if statistics and "bytes_limit" in statistics:
        return statistics["bytes_limit"] - statistics["bytes_in_use"]
    return psutil.virtual_memory().available


def require(n_bytes: float, what: str, advice: str, device: Any = None) -> None:
    """Refuse, before any work, something that cannot fit."""
    if n_bytes > _ALWAYS_FITS and n_bytes > (free := free_bytes(device)):
        raise InvalidInputError(
            f"{what} needs {n_bytes / 1e9:,.1f} GB, but only {free / 1e9:,.1f} GB is free. {advice}"
        )
