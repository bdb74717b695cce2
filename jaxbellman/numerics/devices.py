"""Where a computation runs."""

import functools
from typing import Any

import jax

from jaxbellman.numerics.arrays import has_tracer


def device_for(*arrays: Any) -> Any:
    """Where the first committed array lives, or else the default device."""
    for array in arrays:
        if isinstance(array, jax.Array) and not has_tracer(array) and array.committed:
            return min(array.devices(), key=lambda device: device.id)
    default = jax.default_device.value
    return default if isinstance(default, jax.Device) else _first_device(default)


@functools.cache
def _first_device(platform: str | None) -> Any:
    return jax.local_devices(backend=platform)[0]
