"""What public functions share: check the call, run it eagerly or under tracing, and shape it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbellman import inputs
from jaxbellman.errors import ConvergenceError, InvalidInputError
from jaxbellman.evaluation import failure, planning
from jaxbellman.evaluation.request import Batch, Context, Members, Options
from jaxbellman.evaluation.result import Evaluation, Status
from jaxbellman.evaluation.settings import Settings
from jaxbellman.model import checks
from jaxbellman.model.mdp import MDP
from jaxbellman.numerics import float64, memory
from jaxbellman.numerics.arrays import AnyArray, namespace

_identity = jax.jit(lambda tree: tree)

Compute = Callable[..., Members]  # from a context, a batch and any extra arrays


def run(
    compute: Compute,
    mdp: MDP,
    policy: Any,
    gamma: Any,
    settings: Settings,
    *extra: Any,
    starts: Any = None,
    horizon: int | None = None,
    trailing: tuple[int, ...] = (),
    transposed: bool = False,
) -> Evaluation:
    """`compute` for every policy at every gamma. Values and returns may have `trailing` axes."""
    policy, policy_shape = inputs.policies(mdp, policy)
    gamma = inputs.gammas(gamma)
    shape = (*policy_shape, *gamma.shape)
    if starts is not None:
        starts = inputs.values(mdp, "initial_values", starts, shape)
    options = settings.options(mdp, gamma, policy, starts, extra, horizon=horizon)
    if transposed:
        options = dataclasses.replace(options, transposed=True)
    tolerance = settings.tolerance()
    if 0 in shape:
        values, returns = np.zeros((0, 0, mdp.n_states, *trailing)), np.zeros((0, 0, *trailing))
        empty = Members(values, returns, *np.zeros((5, 0, 0)))
        return _package(empty, shape, gamma, options.method)
    memory.require(
        8 * math.prod(shape) * (mdp.n_states * math.prod(trailing) + 10),
        f"The result for {math.prod(policy_shape):,} policies, {gamma.size:,} gammas and "
        f"{mdp.n_states:,} states",
        "Evaluate the policies in parts, or use `jaxbellman sweep`, which streams them.",
        options.device if options.keep_on_device else None,
    )
    if options.traced:
        inputs.check_policies(mdp, policy)
        arrays = (policy, gamma, starts, extra)
        return compiled(_run_traced, mdp, tolerance, options, *arrays, compute=compute)

    with jax.enable_x64(True):
        context = Context.of(mdp.operand, tolerance, mdp.structure, options)
        batch = _flatten(policy, gamma, starts)
        members = compute(context, batch, *extra)
        method = planning.for_slabs(context, batch).plan.method
        all_converged = not members.status.any()
    if all_converged:
        return _package(members, shape, gamma, method)
    status = np.asarray(members.status)
    stochastic = (status != Status.INVALID_POLICY).all(axis=1)
    checks.assert_stochastic_chains(mdp.structure, stochastic, batch.policies, policy_shape)
    if (status >= Status.INVALID_MODEL).any():
        raise InvalidInputError(f"the input is not valid: {Status(int(status.max())).name}")
    result = _package(members, shape, gamma, method)
    if options.throw:
        raise ConvergenceError(failure.explain(members, shape, gamma, tolerance[2]), result)
    return result


def compiled(
    function: Callable[..., Any],
    mdp: MDP,
    tolerance: tuple[Any, ...],
    options: Options,
    *arrays: Any,
    **static: Any,
) -> Any:
    """`function(context, *arrays, **static)`, compiled and in float64."""
    how = {"use": function, "structure": mdp.structure, "options": options}
    return float64.call(_in_context, mdp.operand, tolerance, *arrays, **how, **static)


def _in_context(
    operand: Any,
    tolerance: tuple[Any, ...],
    *arrays: Any,
    use: Callable[..., Any],
    structure: Any,
    options: Options,
    **static: Any,
) -> Any:
    return use(Context.of(operand, tolerance, structure, options), *arrays, **static)


def _flatten(policy: AnyArray, gamma: AnyArray, starts: AnyArray) -> Batch:
    policies, gammas = inputs.flat_batch(policy), gamma.astype(float).reshape(1, -1)
    if len(policies) > 1:
        gammas = namespace(gamma).broadcast_to(gammas, (len(policies), gamma.size))
    if starts is not None:
        whole = (*inputs.batch_shape(policy), *gamma.shape, starts.shape[-1])
        starts = namespace(starts).broadcast_to(starts, whole).reshape(*gammas.shape, -1)
    return Batch(policies, gammas, starts=starts)


def _run_traced(
    context: Context, policy: Any, gamma: Any, starts: Any, extra: Any, *, compute: Compute
) -> Evaluation:
    """Failure is a status and NaN, and the other members are untouched."""
    batch, options = _flatten(policy, gamma, starts), context.options
    members = compute(context, batch, *extra)
    is_ambiguous = inputs.is_ambiguous(context.structure, policy)
    status = jnp.where(is_ambiguous, Status.INVALID_POLICY, members.status)
    members = failure.mark(members._replace(status=status), options)
    method = planning.for_tiles(context, batch).method
    return _reshape(members, (*inputs.batch_shape(policy), *gamma.shape), gamma, method)


def _reshape(members: Members, shape: tuple[int, ...], gamma: AnyArray, method: str) -> Evaluation:
    values, returns, error, _, _, status, steps = (
        part.reshape((*shape, *part.shape[2:])) for part in members
    )
    converged = (members.status == 0).reshape(shape)
    status, steps = status.astype(np.int32), steps.astype(np.int32)
    return Evaluation(values, returns, error, converged, status, steps, method, gamma.ndim)


def _package(members: Members, shape: tuple[int, ...], gamma: AnyArray, method: str) -> Evaluation:
    if float64.enabled():
        result = _reshape(members, shape, gamma, method)
        # For one policy, a compiled identity saves half of the whole call's time.
        return _identity(result) if len(shape) == gamma.ndim else jax.device_put(result)
    on_host = (part if isinstance(part, np.ndarray) else np.array(part) for part in members)
    return _reshape(Members(*on_host), shape, gamma, method)
