"""Evaluate a flat batch in compiled code, one tile of policies at a time."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbellman.evaluation import certify
from jaxbellman.evaluation.certify import System, Tolerance
from jaxbellman.evaluation.result import Members, Status
from jaxbellman.model.policy import is_valid, read_policy
from jaxbellman.model.tables import Tables
from jaxbellman.numerics.arrays import AnyArray, namespace
from jaxbellman.solvers.choice import Plan


def evaluate_batch(
    model: Tables, plan: Plan, policies: Array, numbers: Float[Array, "3+G"], starts: Array | None
) -> Members:
    """`numbers` holds rtol, atol, max_steps and then the gammas: one array is quicker to pass."""
    tiled = jax.tree.map(lambda batch: to_tiles(batch, plan.tile), (policies, starts))
    tiles = evaluate_tiles(model, plan, tiled[0], numbers, tiled[1])
    values = from_tiles(tiles.values.swapaxes(2, 3), len(policies)).swapaxes(1, 2)
    return Members(values, tiles.summary[: len(policies)])


def evaluate_tiles(
    model: Tables, plan: Plan, policies: Array, numbers: Float[Array, "3+G"], starts: Array | None
) -> Members:
    """The same from `to_tiles`, with the values left as the solvers have them: [tiles, S, tile, G]."""
    tolerance = Tolerance(numbers[0], numbers[1], numbers[2].astype(jnp.int32))

    def evaluate(tile: tuple[Array, Array | None]) -> Members:
        return _evaluate_tile(model, plan, tile[0], numbers[3:], tolerance, tile[1])

    values, summary = map_tiles(evaluate, (policies, starts))
    return Members(values, summary.reshape(-1, *summary.shape[2:]))


def to_tiles(batch: AnyArray, tile: int) -> AnyArray:
    """[N, ...] to [tiles, ..., tile], with the last member repeated to fill the last tile."""
    tile = min(tile, len(batch))
    xp = namespace(batch)
    if len(batch) % tile:
        batch = xp.pad(batch, [(0, -len(batch) % tile)] + [(0, 0)] * (batch.ndim - 1), mode="edge")
    return batch.reshape(-1, tile, *batch.shape[1:]).transpose(0, *range(2, batch.ndim + 1), 1)


def from_tiles(tiles: Array, size: int) -> Array:
    return jnp.moveaxis(tiles, -1, 1).reshape(-1, *tiles.shape[1:-1])[:size]


def map_tiles(function: Callable[[Any], Any], tiles: Any) -> Any:
    """One tile after another, so that working memory does not grow with the batch."""
    if len(jax.tree.leaves(tiles)[0]) > 1:
        return jax.lax.map(function, tiles)
    only = function(jax.tree.map(lambda array: array[0], tiles))
    return jax.tree.map(lambda array: array[None], only)


def _evaluate_tile(
    model: Tables, plan: Plan, raw: Array, gammas: Array, tolerance: Tolerance, starts: Array | None
) -> Members:
    chex.assert_shape(raw, (model.n_states, ..., None))
    chex.assert_rank(gammas, 1)
    policy, defect = read_policy(model, raw)
    gamma_is_valid = (gammas >= 0) & (gammas < 1)
    gammas = jnp.where(gamma_is_valid, gammas, 0)
    fault = jnp.select(
        [~model.valid, ~is_valid(defect, raw)[:, None], ~gamma_is_valid],
        [Status.INVALID_MODEL, Status.INVALID_POLICY, Status.INVALID_GAMMA],
        default=0,
    )
    system = System(
        model,
        policy,
        gammas,
        rewards=policy.average(model.rewards),
        reward_size=policy.average(model.magnitudes).max(axis=0),
        horizon=jnp.broadcast_to(1 / (1 - gammas), fault.shape),
        wanted=fault == 0,
    )
    start = None if starts is None else starts.astype(jnp.float64).transpose(1, 2, 0)
    (values, bound, steps), status = certify.solve(system, plan.solvers, tolerance, start)
    chex.assert_shape(values, (model.n_states, *fault.shape))

    summary = [
        jnp.tensordot(model.initial, values, 1),
        bound.error,
        bound.scale,
        jnp.where(fault, fault, status),
        steps,
    ]
    return Members(values, jnp.stack(summary, axis=-1))
