"""A finite horizon: v = the sum over k < horizon of gamma^k P^k r. All gammas share the terms."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxbellman.evaluation import bound, certify, failure, planning, tiles
from jaxbellman.evaluation.request import Batch, Context, Members
from jaxbellman.model.chains import Values
from jaxbellman.numerics import float64
from jaxbellman.numerics.arrays import T, constant, largest_magnitude, recomputed
from jaxbellman.solvers.sweeps import Series, add_terms, next_terms, powers_of

_BLOCK = 8  # terms that are added to the values in one pass

State = tuple[Values, Values, Array, Array]  # the sum, its last term, that one's weight, its mass


def solve(context: Context, batch: Batch) -> Members:
    return float64.call(_solve, context, batch)


def _solve(context: Context, batch: Batch) -> Members:
    model, horizon = context.model, context.options.horizon or 0
    form, tile_size = planning.for_series(context, batch)

    def solve_tile(tile: Batch) -> tuple[Values, Array]:
        system, fault = tiles.read_system(model, tile, transposed=False)
        chain, zeros = form.build(model, system.policy), jnp.zeros_like(system.gammas)

        def add_block(state: State, length: int) -> State:
            values, term, power, mass = state
            terms = next_terms(chain, term, length)
            weights = power * powers_of(system.gammas, length)[1:]
            mass += constant(weights.sum(axis=0) * largest_magnitude(term))
            return add_terms(values, weights, terms), terms[-1], weights[-1], mass

        first = system.source * min(horizon, 1)
        state = (first + zeros, first, zeros + 1, zeros + constant(largest_magnitude(first)))
        n_blocks, rest = divmod(max(horizon - 1, 0), _BLOCK)
        state = _repeat(lambda state: add_block(state, _BLOCK), state, n_blocks)
        values, _, _, mass = add_block(state, rest) if rest else state
        error, _, scale = bound.from_series(
            Series(constant(values), zeros + horizon, zeros, mass, zeros),
            *constant((system.source_size, system.horizon)),
            roundings=certify.input_roundings(model) + chain.roundings(),
            norm=system.norm,
        )
        summary = [error, scale, constant(system.horizon), fault, zeros + horizon]
        return values, jnp.stack(summary, axis=-1)

    limited = batch._replace(horizons=jnp.full(len(batch.gammas), float(horizon)))
    values, summary = tiles.over_tiles(solve_tile, limited, tile_size)
    members = Members(values, values @ model.initial, *jnp.moveaxis(summary, -1, 0))
    return failure.judge(context, members)


def _repeat(step: Callable[[T], T], state: T, count: int) -> T:
    """Apply `step` so often. Reverse mode keeps only about 2 sqrt(count) of the states."""

    def run(function: Callable[[T], T], state: T, length: int) -> T:
        again = recomputed(function)
        return jax.lax.scan(lambda state, _: (again(state), None), state, length=length)[0]

    if count < 16:
        return run(step, state, count) if count else state
    stretch = math.isqrt(count)
    state = run(lambda state: run(step, state, stretch), state, count // stretch)
    return run(step, state, count % stretch) if count % stretch else state
