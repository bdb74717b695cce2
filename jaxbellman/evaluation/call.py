"""What public functions share: check the call, run it eagerly or under tracing, report failure."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from jaxbellman import inputs
from jaxbellman.errors import ConvergenceError, InvalidInputError
from jaxbellman.evaluation import bound, planning
from jaxbellman.evaluation.episodes import NEAR_ONE
from jaxbellman.evaluation.request import Batch, Context, Members, Options
from jaxbellman.evaluation.result import Evaluation, Status
from jaxbellman.model import arguments, checks
from jaxbellman.model.mdp import MDP, tables_of
from jaxbellman.numerics import float64, memory
from jaxbellman.numerics.arrays import AnyArray, align, has_tracer, namespace
from jaxbellman.solvers.choice import METHODS

DEFAULT_MAX_STEPS = 10_000_000
_MOST_STEPS = 2**31 - 1

_identity = jax.jit(lambda tree: tree)

Compute = Callable[..., Members]  # from a context, a batch and any extra arrays


class Keywords(TypedDict, total=False):
    """The options of `evaluate` that the functions built on it take too."""

    method: str
    rtol: float
    atol: float
    max_steps: int | None
    throw: bool


class Settings(NamedTuple):
    method: str = "auto"
    rtol: Any = 1e-8
    atol: Any = 0.0
    max_steps: int | None = None
    throw: bool = True

    def tolerance(self) -> tuple[Any, Any, int]:
        steps = (
            DEFAULT_MAX_STEPS
            if self.max_steps is None
            else arguments.count("max_steps", self.max_steps)
        )
        return (
            inputs.tolerance("rtol", self.rtol),
            inputs.tolerance("atol", self.atol),
            min(steps, _MOST_STEPS),
        )

    def options(self, mdp: MDP, gamma: AnyArray, placed: Any = None) -> Options:
        if self.method not in METHODS:
            raise InvalidInputError(
                f"method is {self.method!r}; it must be one of {', '.join(METHODS)}"
            )
        highest = 1 if has_tracer(gamma) else gamma.max(initial=0)
        near_one = bool(highest == 1 or (highest > NEAR_ONE and mdp.structure.can_end))
        if not mdp.structure.is_listed:
            # Without classes, a concrete 1 is refused later, and a traced one is invalid.
            near_one = not has_tracer(gamma) and bool(highest == 1)
        device = planning.device_for(placed)
        keep = float64.enabled() and not planning.hardware_of(device).is_host
        return Options(self.method, device, bool(self.throw), keep, near_one=near_one)


def run(
    compute: Compute,
    mdp: MDP,
    policy: Any,
    gamma: Any,
    settings: Settings,
    *extra: Any,
    starts: Any = None,
    label: str | None = None,
    trailing: tuple[int, ...] = (),
    transposed: bool = False,
    **static: Any,
) -> Evaluation:
    """`compute` for every policy at every gamma. Values and returns may have `trailing` axes."""
    policy, policy_shape = inputs.policies(mdp, policy)
    gamma = inputs.gammas(gamma)
    shape = (*policy_shape, *gamma.shape)
    tolerance, options = settings.tolerance(), settings.options(mdp, gamma, policy)
    if transposed:
        options = dataclasses.replace(options, transposed=True)
    if starts is not None:
        starts = inputs.values(mdp, "initial_values", starts, shape)
    if 0 in shape:
        values, returns = np.zeros((0, 0, mdp.n_states, *trailing)), np.zeros((0, 0, *trailing))
        return _package(
            Members(values, returns, *np.zeros((5, 0, 0))), shape, gamma, options.method
        )
    memory.require(
        8 * math.prod(shape) * (mdp.n_states * math.prod(trailing) + 10),
        f"The result for {math.prod(policy_shape):,} policies, {gamma.size:,} gammas and "
        f"{mdp.n_states:,} states",
        "Evaluate the policies in parts, or use `jaxbellman sweep`, which streams them.",
        options.device if options.keep_on_device else None,
    )
    arrays = (mdp.operand, tolerance, policy, gamma, starts, extra)
    how = {"compute": compute, "structure": mdp.structure, "options": options, "label": label}
    if float64.is_traced(arrays):
        inputs.check_policies(mdp, policy, policy_shape)
        return float64.call(
            _run_traced, *arrays, **how, narrow=not float64.enabled(), static=tuple(static.items())
        )

    with jax.enable_x64(True):
        context, batch = _flatten(*arrays[:5], mdp.structure, options)
        members = compute(context, batch, *extra, **static)
        method = label or planning.for_slabs(context, batch).plan.method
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
        raise ConvergenceError(explain(members, shape, gamma, tolerance[2]), result)
    return result


def make_context(
    operand: Any, tolerance: tuple[Any, ...], structure: Any, options: Options
) -> Context:
    return Context(
        tables_of(operand), namespace(*tolerance).array(tolerance, float), structure, options
    )


def _flatten(
    operand: Any,
    tolerance: tuple[Any, ...],
    policy: AnyArray,
    gamma: AnyArray,
    starts: AnyArray,
    structure: Any,
    options: Options,
) -> tuple[Context, Batch]:
    policy_shape = inputs.batch_shape(policy)
    flat = (math.prod(policy_shape), gamma.size)
    policies = policy.reshape(flat[0], *policy.shape[len(policy_shape) :])
    gammas = gamma.astype(float).reshape(1, -1)
    if flat[0] > 1:
        gammas = namespace(gamma).broadcast_to(gammas, flat)
    if starts is not None:
        starts = namespace(starts).broadcast_to(
            starts, (*policy_shape, *gamma.shape, structure.n_states)
        )
        starts = starts.reshape(*flat, -1)
    return make_context(operand, tolerance, structure, options), Batch(
        policies, gammas, starts=starts
    )


def _run_traced(
    *arrays: Any,
    compute: Compute,
    structure: Any,
    options: Options,
    label: str | None,
    narrow: bool,
    static: Any,
) -> Evaluation:
    """Failure is a status and NaN, and the other members are untouched."""
    operand, tolerance, policy, gamma, starts, extra = arrays
    context, batch = _flatten(operand, tolerance, policy, gamma, starts, structure, options)
    members = compute(context, batch, *extra, **dict(static))
    status = jnp.where(
        inputs.is_ambiguous(structure, policy), Status.INVALID_POLICY, members.status
    )
    members = mark_failures(members._replace(status=status), options.throw, narrow)
    method = label or planning.for_tiles(context, batch).method
    return _reshape(members, (*inputs.batch_shape(policy), *gamma.shape), gamma, method)


def mark_failures(members: Members, throw: bool, narrow: bool) -> Members:
    error, status = jax.lax.stop_gradient(members.error), members.status
    if narrow:
        error = bound.to_float32(error, jax.lax.stop_gradient(members.scale))
        status = jnp.where(
            (status == Status.CONVERGED) & jnp.isinf(error), Status.PRECISION_LIMIT, status
        )
    invalid = status >= Status.INVALID_MODEL
    # A product rather than a selection, so that the gradient of a failed member is NaN too.
    poison = jnp.where(status != Status.CONVERGED if throw else invalid, jnp.nan, 1)
    return members._replace(
        values=members.values * align(poison, members.values),
        returns=members.returns * align(poison, members.returns),
        error=jnp.where(invalid, jnp.inf, error),
        status=status,
    )


def _reshape(members: Members, shape: tuple[int, ...], gamma: AnyArray, method: str) -> Evaluation:
    values, returns, error, _, _, status, steps = (
        part.reshape((*shape, *part.shape[2:])) for part in members
    )
    converged = (members.status == 0).reshape(shape)
    return Evaluation(
        values,
        returns,
        error,
        converged,
        status.astype(np.int32),
        steps.astype(np.int32),
        method,
        gamma.ndim,
    )


def _package(members: Members, shape: tuple[int, ...], gamma: AnyArray, method: str) -> Evaluation:
    if float64.enabled():
        result = _reshape(members, shape, gamma, method)
        # For one policy, a compiled identity saves half of the whole call's time.
        return _identity(result) if len(shape) == gamma.ndim else jax.device_put(result)
    on_host = (part if isinstance(part, np.ndarray) else np.array(part) for part in members)
    return _reshape(Members(*on_host), shape, gamma, method)


def explain(members: Members, shape: tuple[int, ...], gamma: np.ndarray, max_steps: int) -> str:
    error, scale, status = (
        np.asarray(part).reshape(shape) for part in (members.error, members.scale, members.status)
    )
    missed = status != Status.CONVERGED
    index = arguments.first(missed)
    lines = [
        f"{missed.sum():,} of {missed.size:,} members missed their tolerance; the first is "
        f"{arguments.subscript('values', index)}, at gamma {np.broadcast_to(gamma, shape)[index]}."
    ]
    if count := (status == Status.STEP_LIMIT).sum():
        lines.append(f"{count:,} reached the step limit of {max_steps:,}: raise max_steps.")
    if count := (status == Status.PRECISION_LIMIT).sum():
        lines.append(f"{count:,} reached the limit of float64 precision.")
    with np.errstate(invalid="ignore", divide="ignore"):
        attainable = (error[missed] / scale[missed]).max()
    lines.append(
        f"rtol={2.2 * attainable:.0e} can be had."
        if np.isfinite(attainable)
        else "No tolerance can be certified."
    )
    lines.append(
        "throw=False, or this error's .result, gives the best values and their true bounds."
    )
    return " ".join(lines)
