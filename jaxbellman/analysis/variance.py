"""The variance of the return, which is the value of squared surprises at gamma squared.

With the surprise r + gamma v(s') - v(s), Var = E[surprise^2] + gamma^2 P Var.
"""

from typing import Any, Unpack

import jax.numpy as jnp
from jaxtyping import Array

from jaxbellman import inputs
from jaxbellman.evaluation import call, certify, episodes, failure, planning, tiles
from jaxbellman.evaluation.request import Batch, Context, Members
from jaxbellman.evaluation.result import Evaluation, Status
from jaxbellman.evaluation.settings import Keywords, Settings
from jaxbellman.model.chains import Values
from jaxbellman.model.mdp import MDP
from jaxbellman.numerics import float64
from jaxbellman.numerics.arrays import UNIT_ROUNDOFF, constant, largest_magnitude, total

_TIGHTER = 32  # the error in v passes into the variance, enlarged


def return_variance(mdp: MDP, policy: Any, gamma: Any, **options: Unpack[Keywords]) -> Evaluation:
    """The variance of the return from each state, as `values` [*B, *G, S]. Random rewards count.

    A relative tolerance is relative to the second moment, the larger of the variance and v^2.
    """
    inputs.model(mdp)
    return call.run(_compiled, mdp, policy, gamma, Settings(**options), mdp.reward_operand)


def _compiled(context: Context, batch: Batch, rewards: Array) -> Members:
    return float64.call(_variance, context, batch, rewards)


def _variance(context: Context, batch: Batch, rewards: Array) -> Members:
    rtol, atol, _ = context.tolerance
    mean = episodes.solve(context.with_tolerance(rtol / _TIGHTER), batch)
    finite = jnp.isfinite(mean.values)
    surprises, rounding = _squared_surprises(
        context, batch._replace(starts=jnp.where(finite, mean.values, 0)), rewards
    )
    squared = batch._replace(gammas=batch.gammas**2, sources=jnp.where(finite, surprises, jnp.nan))
    # A state from which an infinite value can be reached has none itself, so NaN stays among those.
    spread = episodes.solve(context.with_tolerance(rtol / 4, atol / 4), squared)

    # An error e in v changes a surprise by at most 2 e, and so its mean square by this much.
    shift = 2 * mean.error
    passed_on = (
        2 * shift * jnp.sqrt(constant(surprises).max(axis=-1) + rounding) + shift**2 + rounding
    )
    error = spread.error + spread.horizon * passed_on
    worst = jnp.maximum(mean.status, spread.status)
    out_of_steps = (mean.status == Status.STEP_LIMIT) & (worst < Status.INVALID_MODEL)
    variance = spread._replace(
        values=jnp.where(spread.values < 0, 0, spread.values),
        error=error,
        scale=jnp.maximum(spread.scale, mean.scale**2),
        status=jnp.where(out_of_steps, Status.STEP_LIMIT, worst),
        steps=mean.steps + spread.steps,
    )
    return failure.judge(context, variance)


def _squared_surprises(context: Context, batch: Batch, rewards: Array) -> tuple[Array, Array]:
    """E[surprise^2] [B, G, S] for the values in `batch.starts`, and a bound on its rounding."""
    model = context.model
    reward_squares, by_reward = context.structure.reward_moments(model, rewards)
    roundings = 4 * (certify.input_roundings(model) + model.storage.roundings(careful=False))

    def for_tile(tile: Batch) -> tuple[Values, Array]:
        system, _ = tiles.read_system(
            model, tile._replace(horizons=jnp.ones(tile.gammas.shape[1])), transposed=False
        )
        gammas, values = system.gammas, tile.starts
        # Measured from the middle of their range, large values lose less to cancellation.
        centre = 0 if model.can_end else constant(values.max(axis=0) + values.min(axis=0)) / 2
        values -= centre
        here = (values + (1 - gammas) * centre)[:, None]
        by_pair = (
            reward_squares[..., None, None]
            + gammas**2 * model.storage.expect(values**2)
            + 2 * gammas * by_reward.expect(values)
            - 2 * here * (model.rewards[..., None, None] + gammas * model.storage.expect(values))
            + here**2
        )
        by_pair = jnp.where(model.available[..., None, None], by_pair, 0)
        squares = total(system.policy.probabilities[..., None] * by_pair, axis=1)
        size = (
            system.policy.average(reward_squares).max(axis=0)[:, None]
            + largest_magnitude(values) ** 2
            + largest_magnitude(here[:, 0]) ** 2
        )
        rounding = constant(roundings * UNIT_ROUNDOFF * size)
        return jnp.where(squares < 0, 0, squares), rounding

    return tiles.over_tiles(for_tile, batch, planning.tile_for_products(context, batch))
