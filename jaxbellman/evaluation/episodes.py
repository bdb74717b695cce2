"""Gamma = 1, and gammas so near it that the length of an episode gives the better bound.

Closed classes settle the values of some states: 0, infinite, or NaN where the return has no limit.
Cut off there, the chain ends for sure, and a first solve bounds how long that takes.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxbellman.evaluation import linear
from jaxbellman.evaluation.classes import OPEN, Classes
from jaxbellman.evaluation.request import Batch, Context, Members
from jaxbellman.evaluation.result import Status
from jaxbellman.numerics import float64
from jaxbellman.numerics.arrays import AnyArray, align, any_at_all, constant, has_tracer, namespace

NEAR_ONE = 0.99999  # up to here, 1 / (1 - gamma) leaves room for the default tolerance

_LENGTH_RESIDUAL = 0.02


def solve(context: Context, batch: Batch) -> Members:
    """`linear.solve` for any gammas from 0 to 1."""
    if not context.options.near_one:
        return linear.solve(context, batch)
    if not has_tracer(batch.gammas):
        return _solve_near_one(context, batch)
    needed = any_at_all(batch.gammas > NEAR_ONE)
    return jax.lax.cond(needed, _solve_near_one, linear.solve, context, batch)


def _solve_near_one(context: Context, batch: Batch) -> Members:
    xp = namespace(*jax.tree.leaves(batch), context.tolerance)
    is_one = batch.gammas == 1
    column = xp.argmax(is_one, axis=1)[:, None, None]

    def at_one(array: AnyArray) -> AnyArray:
        if array is None or array.shape[1] == 1:
            return array
        return xp.take_along_axis(array, column, axis=1)

    sources = at_one(batch.sources)
    limits = _find_limits(context, batch.policies, sources)
    acts = limits == OPEN
    horizons, lengths = bound_lengths(context, batch.policies, acts)

    if sources is not None:
        sources = xp.where(acts[:, None], sources, 0)
    gammas = xp.where(is_one.any(axis=1, keepdims=True), 1.0, np.nan)
    ended = linear.solve(
        context, Batch(batch.policies, gammas, sources, at_one(batch.starts), acts, horizons)
    )
    values = xp.where(acts[:, None], ended.values, limits[:, None])
    initial = context.model.initial if has_tracer(values) else np.asarray(context.model.initial)
    unbounded = xp.isinf(horizons)[:, None] & (ended.status < Status.INVALID_MODEL)
    with np.errstate(invalid="ignore"):
        returns = ended.returns + xp.where(acts | (initial == 0), 0, limits).sum(
            axis=1, keepdims=True
        )
    ended = ended._replace(
        values=xp.where(unbounded[..., None], np.nan, values),
        returns=xp.where(unbounded, np.nan, returns),
        error=xp.where(unbounded, np.inf, ended.error),
        status=xp.where(unbounded, lengths.status, ended.status),
        steps=ended.steps + lengths.steps,
    )
    if not has_tracer(is_one) and is_one.shape[1] == 1 and is_one.all():
        return ended
    discounted = batch._replace(
        gammas=xp.where(is_one, np.nan, batch.gammas),
        horizons=xp.where(acts.all(axis=1), horizons, np.inf),
    )
    return jax.tree.map(
        lambda one, other: namespace(one, other).where(align(is_one, one), one, other),
        ended,
        linear.solve(context, discounted),
    )


def bound_lengths(
    context: Context, policies: AnyArray, acts: AnyArray, residual: float = _LENGTH_RESIDUAL
) -> tuple[Float[AnyArray, "B"], Members]:
    """A bound on the expected length of an episode that ends for sure, and the lengths found.

    If t - P t >= 1 - e everywhere, the true lengths are at most t / (1 - e).
    """
    xp = namespace(policies, acts, context.tolerance)
    ones = xp.ones(len(acts))
    # With a horizon of 1, the error bound is a bound on the residual.
    batch = Batch(
        policies, ones[:, None], xp.ones_like(acts, float)[:, None], acts=acts, horizons=ones
    )
    problem = context.with_options(transposed=False).with_tolerance(0.0, residual), batch
    lengths = linear.solve(*constant(problem))
    error = xp.minimum(lengths.error[:, 0], 0.25)
    return xp.where(
        error < 0.25, lengths.scale[:, 0] / (1 - 2 * error) * (1 + 1e-9), np.inf
    ), lengths


def _find_limits(context: Context, policies: AnyArray, sources: AnyArray | None) -> AnyArray:
    if sources is None:

        def of_rewards(classes: Classes, rewards: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
            return classes.limits(classes.average(rewards), classes.average(magnitudes))

        return ask_classes(
            of_rewards, context, policies, context.model.rewards, context.model.magnitudes
        )
    if context.options.transposed:
        return ask_classes(Classes.visit_limits, context, policies, sources[:, 0])
    return ask_classes(
        lambda classes, rewards: classes.limits(rewards, 0 * rewards),
        context,
        policies,
        sources[:, 0],
    )


def ask_classes(
    question: Callable[..., np.ndarray], context: Context, policies: AnyArray, *arrays: AnyArray
) -> Float[AnyArray, "B S"]:
    """`question(classes, *arrays)` on the host: at once, or from compiled code."""
    structure = context.structure

    def answer(probabilities: np.ndarray, policies: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        return question(Classes(structure, probabilities, policies), *arrays).astype(float)

    if policies.ndim == 3:
        policies = policies.astype(float, copy=False)
    given: Any = (context.model.storage.probabilities, policies, *arrays)
    if not float64.is_traced(given):
        return answer(*map(np.asarray, given))
    return float64.on_host(answer, policies.shape[:2], *jax.lax.stop_gradient(given))
