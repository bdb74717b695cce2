"""The error bound. docs/error-bound.md derives every line of it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxbellman.numerics.arrays import UNIT_ROUNDOFF
from jaxbellman.solvers.base import Norm, PerMember
from jaxbellman.solvers.sweeps import Series

SLACK = 1 + 2.0**-16  # covers second-order terms and the rounding of the bound itself
_UNDERFLOW = float(np.finfo(np.float64).tiny) / UNIT_ROUNDOFF  # XLA flushes what is smaller to 0
_INPUT_ROUNDINGS = 8  # lets gamma and each row's sum be off in their last bits


class Bound(NamedTuple):
    error: PerMember  # max |values - v_pi| is at most this
    floor: PerMember  # the part of it that no further work can remove
    scale: PerMember  # what a relative tolerance is relative to


def from_residual(
    residual: Float[Array, "S"],
    values: Float[Array, "S"],
    source_size: Array,
    horizon: Array,
    *,
    roundings: int,
    norm: Norm,
) -> Bound:
    """|v - v_pi| <= horizon * |r + gamma P v - v|, for one policy and one gamma."""
    size = norm(values)
    floor = horizon * _rounding(roundings + _INPUT_ROUNDINGS, source_size + size)
    return _bound(horizon * norm(residual) + floor, floor, size, source_size)


def from_series(
    series: Series, source_size: Array, horizon: Array, *, roundings: int, norm: Norm
) -> Bound:
    """The tail of the series, plus what rounding did to each term and to their sum."""
    size = norm(series.values)
    floor = horizon * _rounding(_INPUT_ROUNDINGS, source_size + size)
    terms = horizon * _rounding(roundings, source_size + series.mass)
    summing = _rounding(2.0 * series.steps + 6, series.mass + jnp.abs(series.tail))
    return _bound(series.truncation + terms + summing + floor, floor, size, source_size)


def to_float32(error: Array, size: Array) -> Array:
    """The bound for values of this size once they, and it, are rounded to float32."""
    info = np.finfo(np.float32)
    rounding = jnp.where(size > 0, size * 2.0**-24 + 2 * float(info.tiny), 0)
    return jnp.where(size <= float(info.max), (error + rounding) * SLACK, jnp.inf)


def _rounding(count: int | Array, size: Array) -> Array:
    return count * UNIT_ROUNDOFF * jnp.where(size == 0, 0, size + _UNDERFLOW)


def _bound(error: Array, floor: Array, size: Array, source_size: Array) -> Bound:
    error = jnp.where(jnp.isnan(error), jnp.inf, error * SLACK)
    return Bound(error, floor, jnp.maximum(size, source_size))
