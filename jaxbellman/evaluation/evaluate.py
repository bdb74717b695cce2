"""`evaluate`: check the call, run it eagerly or under tracing, and report what went wrong."""

import math
from typing import Any

import jax
import numpy as np

from jaxbellman import inputs
from jaxbellman.errors import ConvergenceError, InvalidInputError
from jaxbellman.evaluation.eager import evaluate_eagerly
from jaxbellman.evaluation.result import Evaluation, Status
from jaxbellman.evaluation.traced import evaluate_traced
from jaxbellman.model import arguments, checks
from jaxbellman.model.mdp import MDP
from jaxbellman.numerics import float64
from jaxbellman.numerics.arrays import AnyArray, namespace
from jaxbellman.solvers.choice import METHODS

DEFAULT_MAX_STEPS = 10_000_000
_MOST_STEPS = 2**31 - 1


def evaluate(
    mdp: MDP,
    policy: Any,
    gamma: Any,
    *,
    method: str = "auto",
    rtol: float = 1e-8,
    atol: float = 0.0,
    max_steps: int | None = None,
    initial_values: Any = None,
    throw: bool = True,
) -> Evaluation:
    """Solve v = r_pi + gamma P_pi v for every policy at every gamma, and bound the error.

    Args:
        mdp: The model.
        policy: Probabilities [*B, S, A] as floats, or actions [*B, S] as integers.
        gamma: Discount factors of any shape *G.
        method: "auto", or the name of a solver.
        rtol: With `atol`: a member has converged once `error_bound <= atol + rtol * scale`, where
            scale is the larger of max |v| and the largest expected absolute one-step reward.
        atol: See `rtol`.
        max_steps: The most sweeps and direct solves for one member. Ten million by default.
        initial_values: A guess that broadcasts to [*B, *G, S].
        throw: Whether a member that misses its tolerance raises `ConvergenceError`, or is NaN under
            tracing. Otherwise it has its best values and their true bound.
    """
    policy, policy_shape = inputs.policies(mdp, policy)
    gamma = inputs.gammas(gamma)
    shape = (*policy_shape, *gamma.shape)
    if method not in METHODS:
        raise InvalidInputError(f"method is {method!r}; it must be one of {', '.join(METHODS)}")
    steps = DEFAULT_MAX_STEPS if max_steps is None else arguments.count("max_steps", max_steps)
    settings = (
        inputs.tolerance("rtol", rtol),
        inputs.tolerance("atol", atol),
        min(steps, _MOST_STEPS),
    )
    if initial_values is not None:
        initial_values = inputs.values(mdp, "initial_values", initial_values, shape)
    if 0 in shape:
        return _package(np.zeros((*shape, mdp.n_states)), np.zeros((*shape, 5)), shape, method)
    if float64.is_traced(mdp, policy, gamma, settings, initial_values):
        inputs.check_policies(mdp, policy, policy_shape)
        return evaluate_traced(mdp, policy, gamma, settings, initial_values, method, throw)

    with jax.enable_x64(True):
        n_policies = math.prod(policy_shape)
        flat = policy.reshape(n_policies, *policy.shape[len(policy_shape) :])
        if initial_values is not None:
            spread = namespace(initial_values).broadcast_to(initial_values, (*shape, mdp.n_states))
            initial_values = spread.reshape(n_policies, gamma.size, mdp.n_states)
    numbers = np.concatenate([settings, gamma.ravel()], dtype=np.float64)
    (values, summary), method = evaluate_eagerly(mdp, flat, numbers, initial_values, method)

    status = summary[..., 3]
    if not status.any():
        return _package(values, summary, shape, method)
    if (invalid := status[:, 0] == Status.INVALID_POLICY).any():
        member = int(invalid.argmax())
        checks.check_policy(mdp.structure, np.asarray(flat)[member][None], member, policy_shape)
    if (status >= Status.INVALID_MODEL).any():
        raise InvalidInputError(f"the input is not valid: {Status(int(status.max())).name}")
    result = _package(values, summary, shape, method)
    if throw:
        raise ConvergenceError(_explain(summary.reshape(*shape, 5), gamma, steps), result)
    return result


def _package(
    values: AnyArray, summary: np.ndarray, shape: tuple[int, ...], method: str
) -> Evaluation:
    returns, bounds, _, status, steps = (summary[..., k].reshape(shape) for k in range(5))
    result = Evaluation(
        values=values.reshape(*shape, values.shape[-1]),
        expected_return=returns.copy(),
        error_bound=bounds.copy(),
        converged=np.asarray(status == Status.CONVERGED),
        status=status.astype(np.int32),
        steps=steps.astype(np.int32),
        method=method,
    )
    return jax.device_put(result) if float64.enabled() else result


def _explain(summary: np.ndarray, gamma: np.ndarray, max_steps: int) -> str:
    _, bounds, scales, status, _ = np.moveaxis(summary, -1, 0)
    missed = status != Status.CONVERGED
    index = arguments.first(missed)
    lines = [
        f"{missed.sum():,} of {missed.size:,} members missed their tolerance; the first is "
        f"{arguments.subscript('values', index)}, at gamma {np.broadcast_to(gamma, missed.shape)[index]}."
    ]
    if count := (status == Status.STEP_LIMIT).sum():
        lines.append(f"{count:,} reached the step limit of {max_steps:,}: raise max_steps.")
    if count := (status == Status.PRECISION_LIMIT).sum():
        lines.append(f"{count:,} reached the limit of float64 precision.")
    with np.errstate(invalid="ignore"):
        attainable = (bounds[missed] / scales[missed]).max()
    if np.isfinite(attainable):
        lines.append(f"rtol={2.2 * attainable:.0e} can be had.")
    lines.append(
        "throw=False, or this error's .result, gives the best values and their true bounds."
    )
    return " ".join(lines)
