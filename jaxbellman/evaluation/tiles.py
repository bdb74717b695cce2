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
from jaxbellman.solvers.choice import Plan


def evaluate_batch(
    model: Tables, plan: Plan, policies: Array, numbers: Float[Array, "3+G"], starts: Array | None
) -> Members:
    """`numbers` holds rtol, atol, max_steps and then the gammas: one array is quicker to pass."""
    tolerance = Tolerance(numbers[0], numbers[1], numbers[2].astype(jnp.int32))

    def evaluate(policies: Array, starts: Array | None) -> Members:
        return _evaluate_tile(model, plan, policies, numbers[3:], tolerance, starts)

    return map_tiles(evaluate, plan.tile, policies, starts)


def map_tiles(function: Callable[..., Any], tile: int, *batches: Any) -> Any:
    """`function(*batches)` over slices of axis 0, so that working memory is that of one tile."""
    size = len(jax.tree.leaves(batches)[0])
    if size <= tile:
        return function(*batches)
    n_tiles = -(-size // tile)

    def split(array: Array) -> Array:
        padding = [(0, n_tiles * tile - size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, mode="edge").reshape(n_tiles, tile, *array.shape[1:])

    results = jax.lax.map(lambda parts: function(*parts), jax.tree.map(split, batches))
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:size], results)


def _evaluate_tile(
    model: Tables, plan: Plan, raw: Array, gammas: Array, tolerance: Tolerance, starts: Array | None
) -> Members:
    chex.assert_shape(raw, (None, model.n_states, ...))
    chex.assert_rank(gammas, 1)
    policy, defect = read_policy(model, jnp.moveaxis(raw, 0, -1))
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
    start = None if starts is None else starts.astype(jnp.float64).transpose(2, 0, 1)
    (values, bound, steps), status = certify.solve(system, plan.solvers, tolerance, start)
    chex.assert_shape(values, (model.n_states, *fault.shape))

    values = values.transpose(1, 2, 0)
    summary = [
        values @ model.initial,
        bound.error,
        bound.scale,
        jnp.where(fault, fault, status),
        steps,
    ]
    return Members(values, jnp.stack(summary, axis=-1))
