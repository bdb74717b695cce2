"""Evaluate inside the caller's own transformation, where failure is a status and NaN."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxbellman import inputs
from jaxbellman.evaluation import bound, planning
from jaxbellman.evaluation.result import Evaluation, Status
from jaxbellman.evaluation.tiles import evaluate_batch
from jaxbellman.model.mdp import MDP, tables_of
from jaxbellman.model.structure import Structure
from jaxbellman.numerics import float64
from jaxbellman.numerics.arrays import AnyArray


def evaluate_traced(
    mdp: MDP,
    policy: AnyArray,
    gamma: AnyArray,
    settings: tuple[Any, ...],
    starts: AnyArray | None,
    method: str,
    throw: bool,
) -> Evaluation:
    return float64.call(
        _evaluate,
        mdp.operand,
        policy,
        gamma,
        settings,
        starts,
        structure=mdp.structure,
        device=planning.device_for(),
        method=method,
        throw=throw,
        narrow=not float64.enabled(),
    )


def _evaluate(
    operand: Any,
    policy: Array,
    gamma: Array,
    settings: tuple[Array, ...],
    starts: Array | None,
    *,
    structure: Structure,
    device: Any,
    method: str,
    throw: bool,
    narrow: bool,
) -> Evaluation:
    policy_shape = inputs.batch_shape(policy)
    shape, n_policies = (*policy_shape, *gamma.shape), math.prod(policy_shape)
    flat = policy.reshape(n_policies, *policy.shape[len(policy_shape) :])
    if starts is not None:
        starts = jnp.broadcast_to(starts, (*shape, structure.n_states))
        starts = starts.reshape(n_policies, gamma.size, -1)
    numbers = jnp.concatenate([jnp.array(settings, jnp.float64), gamma.ravel()])
    plan = planning.for_tiles(structure, device, n_policies, gamma.size, flat.ndim == 2, method)
    # The barrier keeps XLA from spending minutes on folding a large model into constants.
    model, plan = jax.lax.optimization_barrier((tables_of(operand), plan))
    values, summary = evaluate_batch(model, plan, flat, numbers, starts)

    returns, error, scale, status, steps = jnp.moveaxis(summary.reshape(*shape, 5), -1, 0)
    status = jnp.where(inputs.is_ambiguous(structure, policy), Status.INVALID_POLICY, status)
    if narrow:
        error = bound.to_float32(error, scale)
        status = jnp.where(
            (status == Status.CONVERGED) & jnp.isinf(error), Status.PRECISION_LIMIT, status
        )
    invalid = status >= Status.INVALID_MODEL
    failed = status != Status.CONVERGED if throw else invalid
    # A product rather than a selection, so that the gradient of a failed member is NaN too.
    poison = jnp.where(failed, jnp.nan, 1)
    return Evaluation(
        values=values.reshape(*shape, -1) * poison[..., None],
        expected_return=returns * poison,
        error_bound=jnp.where(invalid, jnp.inf, error),
        converged=status == Status.CONVERGED,
        status=status.astype(jnp.int32),
        steps=steps.astype(jnp.int32),
        method=plan.method,
    )
