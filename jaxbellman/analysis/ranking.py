"""Compare policies no more finely than their error bounds allow."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Int

from jaxbellman import inputs
from jaxbellman.errors import InvalidInputError
from jaxbellman.evaluation.evaluate import evaluate
from jaxbellman.evaluation.result import Evaluation
from jaxbellman.model.mdp import MDP
from jaxbellman.numerics import float64
from jaxbellman.numerics.arrays import AnyArray, namespace

_GRID = 256
_AT_ONCE = 32  # gammas, in every call, so that one compilation serves
_FIRST_RTOL = 1e-9
_NARROWEST = 1e-15


def rank(result: Evaluation) -> Int[AnyArray, "*B_G"]:
    """1 plus the number of policies whose expected return is certainly higher at the same gamma.

    Policies whose bounds overlap do not outrank each other. A NaN return comes last.
    """
    if result.expected_return.shape != result.error_bound.shape:
        raise InvalidInputError("rank needs one expected return for each policy and gamma")
    returns, bounds = result.expected_return, result.error_bound
    if float64.is_traced(returns, bounds):
        return float64.call(_rank, returns, bounds, gamma_ndim=result.gamma_ndim)
    # NumPy sorts several times faster than XLA, and compiles nothing.
    with np.errstate(invalid="ignore"):
        ranks = _rank(np.asarray(returns), np.asarray(bounds), gamma_ndim=result.gamma_ndim)
    return jax.device_put(ranks) if float64.enabled() else ranks


def _rank(returns: AnyArray, bounds: AnyArray, *, gamma_ndim: int) -> AnyArray:
    xp, shape, n_axes = namespace(returns), returns.shape, returns.ndim - gamma_ndim
    flat = (math.prod(shape[:n_axes]), math.prod(shape[n_axes:]))
    returns, bounds = returns.reshape(flat).T, bounds.reshape(flat).T
    # The bound is on values; their weighted sum rounds a little more.
    sizes = xp.where(xp.isfinite(returns), abs(returns), 0)
    margins = bounds + 4 * xp.finfo(returns.dtype).eps * sizes
    lows, known = returns - margins, ~xp.isnan(returns)
    lows = xp.sort(xp.where(xp.isnan(lows), -np.inf, lows))
    better = flat[0] - _count_up_to(lows, returns + margins)
    ranks = 1 + xp.where(known, better, known.sum(axis=1, keepdims=True))
    return ranks.T.reshape(shape).astype(np.int32)


def _count_up_to(ascending: AnyArray, limits: AnyArray) -> AnyArray:
    """Row by row."""
    if namespace(limits) is not np:
        return jax.vmap(functools.partial(jnp.searchsorted, side="right"))(ascending, limits)
    counts = np.empty(limits.shape, int)
    for row, order in enumerate(limits.argsort()):  # searches in order stay in the cache
        counts[row, order] = ascending[row].searchsorted(limits[row, order], side="right")
    return counts


def crossings(mdp: MDP, policy_a: Any, policy_b: Any) -> np.ndarray:
    """The gammas between 0 and 0.99999 at which the two expected returns change order, ascending.

    Changes are sought between 256 gammas, spaced evenly in log(gamma / (1 - gamma)), and then
    narrowed down as far as the error bounds allow. Two within one step of that grid cancel.
    """
    pair = np.stack([_as_probabilities(mdp, policy) for policy in (policy_a, policy_b)])

    def leads(gammas: np.ndarray) -> np.ndarray:
        """By how much the first policy is ahead, or NaN where the bounds leave that open."""
        for rtol in (_FIRST_RTOL, 0.0):
            result = evaluate(mdp, pair, gammas, rtol=rtol, throw=False)
            lead = np.subtract(*np.asarray(result.expected_return))
            if (certain := np.abs(lead) > np.asarray(result.error_bound).sum(axis=0)).all():
                break
        return np.where(certain, lead, np.nan)

    def narrowed(bracket: _Bracket) -> list[_Bracket]:
        (low, high, lead_at_low, lead_at_high), guess = bracket, bracket.guess
        shares = np.geomspace(0.5, 1e-9, _AT_ONCE // 2)  # ever closer to the guess, on both sides
        inner = np.append(guess - (guess - low) * shares, guess + (high - guess) * shares[::-1])
        return _changes(np.r_[low, inner, high], np.r_[lead_at_low, leads(inner), lead_at_high])

    grid = scipy.special.expit(np.linspace(-7, scipy.special.logit(0.99999), _GRID))
    grid[0] = 0
    brackets = _changes(grid, np.concatenate([leads(part) for part in grid.reshape(-1, _AT_ONCE)]))
    found = []
    while brackets:
        low, high, *_ = bracket = brackets.pop()
        for inner in narrowed(bracket):
            if _NARROWEST < inner.high - inner.low < 0.9 * (high - low):
                brackets.append(inner)
            else:
                found.append(inner.guess)
    return np.sort(found)


class _Bracket(NamedTuple):
    low: float
    high: float
    lead_at_low: float
    lead_at_high: float

    @property
    def guess(self) -> float:
        """Where a straight line would cross."""
        share = self.lead_at_low / (self.lead_at_low - self.lead_at_high)
        return self.low + share * (self.high - self.low)


def _changes(gammas: np.ndarray, leads: np.ndarray) -> list[_Bracket]:
    gammas, leads = gammas[~np.isnan(leads)], leads[~np.isnan(leads)]
    (places,) = np.nonzero(np.diff(leads > 0))
    return [_Bracket(*gammas[k : k + 2], *leads[k : k + 2]) for k in places]


def _as_probabilities(mdp: MDP, policy: Any) -> np.ndarray:
    policy, shape = inputs.policies(mdp, policy)
    if shape:
        raise InvalidInputError(
            f"crossings compares two single policies, not a batch of shape {shape}"
        )
    inputs.check_policies(mdp, policy)
    if inputs.is_deterministic(policy):
        return np.eye(mdp.n_actions)[np.where(mdp.terminal, 0, policy)]
    return np.asarray(policy)
