"""Batches with any number of axes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxbellman.numerics.arrays import T


def with_batch_shape(tree: T, shape: tuple[int, ...]) -> T:
    """Each array with these axes in place of its first."""
    return jax.tree.map(lambda array: array.reshape((*shape, *array.shape[1:])), tree)


def vmap_leading(
    function: Callable[..., Array],
    ranks: tuple[int, ...],
    *arrays: Array,
    at_once: int | None = None,
) -> Array:
    """Map over all axes but the last `ranks[i]` of each array; over the first, `at_once` at a time.

    What does not vary along an axis is not mapped over it, so that its work is shared.
    """
    depth = max(array.ndim - rank for array, rank in zip(arrays, ranks, strict=True))
    if depth == 0:
        return function(*arrays)
    padded = [
        jnp.expand_dims(array, range(depth + rank - array.ndim))
        for array, rank in zip(arrays, ranks, strict=True)
    ]
    varying = {index: array for index, array in enumerate(padded) if len(array) != 1}

    def for_one(own: dict[int, Array], at_once: int | None = None) -> Array:
        parts = (own[index] if index in own else array[0] for index, array in enumerate(padded))
        return vmap_leading(function, ranks, *parts, at_once=at_once)

    if not varying:
        return for_one({}, at_once)[None]
    if at_once is None or at_once >= max(map(len, varying.values())):
        return jax.vmap(for_one)(varying)
    return jax.lax.map(for_one, varying, batch_size=at_once if at_once > 1 else None)
