"""Gain and bias of chains that soon forget where they began, from the terms d_k = P^k r.

The gain lies within the range of every d_k, and the bias is the sum of d_k - gain. If n steps lead
from anywhere to one state with probability at least p, each n steps shrink that range by 1 - p,
which bounds the rest of the sum.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbellman.evaluation import bound, certify, planning, tiles
from jaxbellman.evaluation.request import Batch, Context
from jaxbellman.model.chains import Values
from jaxbellman.numerics.arrays import UNIT_ROUNDOFF
from jaxbellman.solvers.sweeps import next_terms

_BLOCK = 4
_LEAST_GAIN = 1.5  # the factor by which a block must narrow the range, or the chain is too slow
_SETTLED = 64 * UNIT_ROUNDOFF


class Averages(NamedTuple):
    bias: Float[Array, "B S"]
    gain: Float[Array, "B"]
    gain_error: Float[Array, "B"]
    bias_error: Float[Array, "B"]  # infinite for a chain that mixes too slowly, or bad input
    reward_size: Float[Array, "B"]


class _Sum(NamedTuple):
    terms: Float[Array, "S B 2"]  # d_n, and the chance of being at the one state after n steps
    total: Float[Array, "S B"]  # of d_1 to d_n
    length: Array
    width: Float[Array, "B"]
    narrowing: Array


def averages(context: Context, policies: Array) -> Averages:
    """For a model in which no episode ends."""
    model, batch = context.model, Batch(policies, jnp.zeros((len(policies), 2)))
    form, tile_size = planning.for_series(context, batch)

    def for_tile(tile: Batch) -> tuple[Values, Array]:
        system, _ = tiles.read_system(model, tile, transposed=False)
        chain, size = form.build(model, system.policy), system.source_size[:, 0]
        flow = context.structure.flow_form().build(model, system.policy)
        busiest = next_terms(flow, jnp.ones_like(system.source), _BLOCK)[-1].argmax(axis=0)
        is_busiest = jnp.arange(model.n_states)[:, None, None] == busiest

        def add_block(now: _Sum) -> _Sum:
            terms = next_terms(chain, now.terms, _BLOCK)
            width = jnp.ptp(terms[-1, ..., 0], axis=0)
            narrowing = (width * _LEAST_GAIN <= now.width) | (width <= _SETTLED * size)
            total = sum(terms[..., 0], now.total)
            return _Sum(terms[-1], total, now.length + _BLOCK, width, narrowing.all())

        def goes_on(now: _Sum) -> Array:
            unsettled = (now.width > _SETTLED * size).any()
            return unsettled & now.narrowing & (now.length + _BLOCK <= context.tolerance.max_steps)

        rewards, first = system.source[..., 0], jnp.concatenate([system.source, is_busiest], 2)
        start = _Sum(first, 0 * rewards, jnp.array(0.0), size + jnp.inf, jnp.array(True))
        terms, total, count, width, _ = jax.lax.while_loop(goes_on, add_block, start)

        gain = terms[..., 0].min(axis=0) + width / 2
        roundings = (count + 1) * (certify.input_roundings(model) + chain.roundings())
        drift = roundings * UNIT_ROUNDOFF * size  # of any one term, from rounding
        gain_error = width / 2 + drift
        rest = (width + 2 * drift) * count / terms[..., 1].min(axis=0)
        bias_error = (count + 1) * (gain_error + 2 * drift) + rest
        is_settled = system.wanted[:, 0] & (width <= _SETTLED * size) & (rest >= 0)
        bias_error = jnp.where(is_settled, bias_error, jnp.inf)
        figures = [gain, gain_error * bound.SLACK, bias_error * bound.SLACK, size]
        return (rewards + total - (count + 1) * gain)[..., None], jnp.stack(figures, axis=-1)

    bias, figures = tiles.over_tiles(for_tile, batch, tile_size)
    return Averages(bias[:, 0], *figures.T)
