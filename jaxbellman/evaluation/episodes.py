"""Gamma = 1, and gammas so near it that the length of an episode gives the better bound.

Closed classes settle the values of some states: 0, infinite, or NaN where the return has no limit.
Cut off there, the chain ends for sure, and a first solve bounds how long that takes.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxbellman.evaluation import linear
from jaxbellman.evaluation.classes import OPEN, Classes
from jaxbellman.evaluation.request import Batch, Context, Members
from jaxbellman.evaluation.result import Status
from jaxbellman.model.structure import PairMatrix
from jaxbellman.numerics import float64
from jaxbellman.numerics.arrays import (
    AnyArray,
    T,
    align,
    any_at_all,
    constant,
    has_tracer,
    namespace,
)

NEAR_ONE = 0.99999  # up to here, 1 / (1 - gamma) leaves room for the default tolerance

_LENGTH_RESIDUAL = 0.02
_PER_GAMMA = ("gammas", "sources", "starts")


def solve(context: Context, batch: Batch) -> Members:
    """`linear.solve` for any gammas from 0 to 1."""
    if not context.options.near_one:
        return linear.solve(context, batch)
    xp, is_one = context.namespace, batch.gammas == 1
    cut = _only_if(batch.gammas > NEAR_ONE, lambda: _cut(context, batch))
    if not context.is_staged and is_one.shape[1] == 1 and is_one.all():
        return _solve_cut(context, batch, cut)
    always_ends = (cut.limits == OPEN).all(axis=1)
    discounted = linear.solve(
        context,
        batch._replace(
            gammas=xp.where(is_one, np.nan, batch.gammas),
            horizons=xp.where(always_ends, cut.horizons, np.inf),
        ),
    )

    def with_ones() -> Members:
        return jax.tree.map(
            lambda one, other: namespace(one, other).where(align(is_one, one), one, other),
            _solve_cut(context, batch, cut),
            discounted,
        )

    return _only_if(is_one, with_ones, discounted)


def _only_if(flags: AnyArray, compute: Callable[[], T], otherwise: T | None = None) -> T:
    """In compiled code, skip `compute` unless some flag is set; by default that gives zeros."""
    if not has_tracer(flags):
        return compute()
    compute = jax.jit(compute)  # so that it is traced only once
    if otherwise is None:
        otherwise = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))
    return jax.lax.cond(any_at_all(flags), compute, lambda: otherwise)


def solve_at_one(context: Context, batch: Batch) -> Members:
    """Only the members whose gamma is 1 are of any use."""
    return _solve_cut(context, batch, _cut(context, batch))


class _Cut(NamedTuple):
    """Each policy's chain, ended wherever its closed classes settle the value."""

    limits: Float[AnyArray, "B S"]
    horizons: Float[AnyArray, "B"]
    lengths: Members


def _cut(context: Context, batch: Batch) -> _Cut:
    limits = _find_limits(context, batch.policies, _at_one(context, batch, batch.sources))
    return _Cut(limits, *bound_lengths(context, batch.policies, limits == OPEN))


def _solve_cut(context: Context, batch: Batch, cut: _Cut) -> Members:
    xp, (limits, horizons, lengths) = context.namespace, cut
    acts = limits == OPEN
    whole = batch._replace(
        gammas=xp.where(batch.gammas == 1, batch.gammas, np.nan),
        sources=None if batch.sources is None else xp.where(acts[:, None], batch.sources, 0),
        acts=acts,
        horizons=horizons,
    )
    # All of a policy's members at 1 have the same values, but each has its own derivative.
    one = whole._replace(
        **{name: _at_one(context, batch, getattr(whole, name)) for name in _PER_GAMMA}
    )
    ended = linear.solve(context, one)
    if context.is_staged:
        each = jax.tree.map(
            lambda part: xp.broadcast_to(part, batch.gammas.shape + part.shape[2:]), ended
        )
        ended = linear.attach_derivative(context, whole, each)

    unbounded = xp.isinf(horizons)[:, None] & (ended.status < Status.INVALID_MODEL)
    values = namespace(ended.values).where(acts[:, None], ended.values, limits[:, None])
    with np.errstate(invalid="ignore"):
        settled = xp.where(acts | (xp.asarray(context.model.initial) == 0), 0, limits)
        returns = ended.returns + settled.sum(axis=1, keepdims=True)
    return ended._replace(
        values=namespace(values).where(unbounded[..., None], np.nan, values),
        returns=xp.where(unbounded, np.nan, returns),
        error=xp.where(unbounded, np.inf, ended.error),
        status=xp.where(unbounded, lengths.status, ended.status),
        steps=ended.steps + lengths.steps,
    )


def _at_one(context: Context, batch: Batch, array: AnyArray) -> AnyArray:
    """Of an array [B, #G, ...], the part for each policy's first gamma that is 1."""
    if array is None or array.shape[1] == 1:
        return array
    xp = context.namespace
    return xp.take_along_axis(array, align(xp.argmax(batch.gammas == 1, axis=1), array), axis=1)


def bound_lengths(
    context: Context, policies: AnyArray, acts: AnyArray
) -> tuple[Float[AnyArray, "B"], Members]:
    """A bound on the expected length of an episode that ends for sure, and the lengths found.

    If t - P t >= 1 - e everywhere, the true lengths are at most t / (1 - e).
    """
    xp = context.namespace
    ones = xp.ones(len(acts))
    # With a horizon of 1, the error bound is a bound on the residual.
    batch = Batch(
        policies, ones[:, None], xp.ones_like(acts, float)[:, None], acts=acts, horizons=ones
    )
    problem = context.with_options(transposed=False).with_tolerance(0.0, _LENGTH_RESIDUAL), batch
    lengths = linear.solve(*constant(problem))
    error = xp.minimum(lengths.error[:, 0], 0.25)
    longest = lengths.scale[:, 0] / (1 - 2 * error) * (1 + 1e-9)
    return xp.where(error < 0.25, longest, np.inf), lengths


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
    """`question(classes, *arrays)` on the host."""

    def answer(matrix: PairMatrix, policies: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        return question(Classes(structure, matrix, policies), *arrays)

    structure = context.structure
    policies = policies.astype(float, copy=False) if policies.ndim == 3 else policies
    return ask_host(answer, policies.shape[:2], context, policies, *arrays)


def ask_host(
    question: Callable[..., np.ndarray], shape: tuple[int, ...], context: Context, *arrays: AnyArray
) -> AnyArray:
    """`question(pair_matrix, *arrays)` as floats: at once, or from compiled code."""
    structure, listing = context.structure, context.model.storage.listing()
    n_listed = len(listing)

    def answer(*given: np.ndarray) -> np.ndarray:
        return question(structure.pair_matrix(*given[:n_listed]), *given[n_listed:]).astype(float)

    if not context.is_staged:
        return answer(*map(np.asarray, (*listing, *arrays)))
    return float64.on_host(answer, shape, *jax.lax.stop_gradient((*listing, *arrays)))
