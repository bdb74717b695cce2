"""A finite horizon: v = the sum over k < horizon of gamma^k P^k r. All gammas share the terms."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxbellman.evaluation import bound, certify, planning, tiles
from jaxbellman.evaluation.request import Batch, Context, Members
from jaxbellman.evaluation.result import Status
from jaxbellman.model.chains import Values
from jaxbellman.numerics import float64
from jaxbellman.numerics.arrays import constant, largest_magnitude
from jaxbellman.solvers.sweeps import Series


def solve(context: Context, batch: Batch, *, horizon: int) -> Members:
    return float64.call(_solve, context, batch, horizon=horizon)


def _solve(context: Context, batch: Batch, *, horizon: int) -> Members:
    model, (rtol, atol, _) = context.model, context.tolerance
    form = planning.form_for_products(context, batch)

    def solve_tile(tile: Batch) -> tuple[Values, Array]:
        system, fault = tiles.read_system(model, tile, transposed=False)
        chain = form.build(model, system.policy)

        def add_term(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
            values, term, power, mass = state
            mass += constant(power * largest_magnitude(term))
            return (values + power * term, chain.expect(term), power * system.gammas, mass), None

        zeros = jnp.zeros_like(system.gammas)
        start = (jnp.zeros((model.n_states, *zeros.shape)), system.source, zeros + 1, zeros)
        (values, _, _, mass), _ = jax.lax.scan(add_term, start, length=horizon)
        steps = zeros + horizon
        roundings = certify.input_roundings(model) + chain.roundings()
        series = Series(constant(values), steps, zeros, mass, zeros)
        error, _, scale = constant(
            bound.from_series(series, system.source_size, system.horizon, roundings=roundings, norm=system.norm)
        )
        met = (error <= atol + rtol * scale) & jnp.isfinite(error)
        status = jnp.where(fault, fault, jnp.where(met, Status.CONVERGED, Status.PRECISION_LIMIT))
        return values, jnp.stack([error, scale, system.horizon, status, steps], axis=-1)

    size = len(batch.gammas)
    limited = batch._replace(horizons=jnp.full(size, float(horizon)))
    values, summary = tiles.map_tiles(
        solve_tile, tiles.to_tiles(limited, planning.tile_for_products(context, batch))
    )
    values, summary = tiles.from_tiles(values, size), summary.reshape(-1, *summary.shape[2:])[:size]
    return Members(values, values @ model.initial, *jnp.moveaxis(summary, -1, 0))
