"""Decide which members failed, and make sure that no failure looks like a plausible number."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxbellman.evaluation import bound
from jaxbellman.evaluation.request import Context, Members, Options
from jaxbellman.evaluation.result import Status
from jaxbellman.model import arguments
from jaxbellman.numerics.arrays import align


def judge(context: Context, members: Members) -> Members:
    """The statuses of members whose bounds were found outside the certifying loop."""
    met = context.tolerance.is_met(members.error, members.scale)
    status = jnp.select(
        [members.status >= Status.INVALID_MODEL, met, members.status == Status.STEP_LIMIT],
        [members.status, Status.CONVERGED, Status.STEP_LIMIT],
        Status.PRECISION_LIMIT,
    )
    return members._replace(status=status)


def mark(members: Members, options: Options) -> Members:
    """NaN in place of the errors that compiled code cannot raise."""
    error, status = jax.lax.stop_gradient(members.error), members.status
    if options.narrow:
        error = bound.to_float32(error, jax.lax.stop_gradient(members.scale))
        status = jnp.where(
            (status == Status.CONVERGED) & jnp.isinf(error), Status.PRECISION_LIMIT, status
        )
    invalid = status >= Status.INVALID_MODEL
    failed = status != Status.CONVERGED if options.throw and options.traced else invalid
    # A product rather than a selection, so that the gradient of a failed member is NaN too.
    poison = jnp.where(failed, jnp.nan, 1)
    return members._replace(
        values=members.values * align(poison, members.values),
        returns=members.returns * align(poison, members.returns),
        error=jnp.where(invalid, jnp.inf, error),
        status=status,
    )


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
