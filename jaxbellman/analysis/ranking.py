"""Compare policies no more finely than their error bounds allow."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Int

from jaxbellman import inputs
from jaxbellman.errors import InvalidInputError
from jaxbellman.evaluation.evaluate import evaluate
from jaxbellman.evaluation.result import Evaluation
from jaxbellman.model.mdp import MDP
from jaxbellman.numerics import float64
from jaxbellman.numerics.arrays import AnyArray

_GRID = 256
_REFINEMENTS = 8


def rank(result: Evaluation) -> Int[AnyArray, "*B_G"]:
    """1 plus the number of policies whose expected return is certainly higher at the same gamma.

    Policies whose bounds overlap do not outrank each other. A NaN return comes last.
    """
    if result.expected_return.shape != result.error_bound.shape:
        raise InvalidInputError("rank needs one expected return for each policy and gamma")
    return float64.call(
        _rank, result.expected_return, result.error_bound, gamma_ndim=result.gamma_ndim
    )


def _rank(returns: Array, bounds: Array, *, gamma_ndim: int) -> Array:
    def at_one_gamma(returns: Array, bounds: Array) -> Array:
        # The bound is on values; their weighted sum rounds a little more.
        margins = bounds + 4 * jnp.finfo(returns.dtype).eps * jnp.where(
            jnp.isfinite(returns), jnp.abs(returns), 0
        )
        lows = jnp.sort(
            jnp.nan_to_num(returns - margins, nan=-jnp.inf, neginf=-jnp.inf, posinf=jnp.inf)
        )
        better = len(lows) - jnp.searchsorted(lows, returns + margins, side="right")
        return 1 + jnp.where(jnp.isnan(returns), (~jnp.isnan(returns)).sum(), better).astype(
            jnp.int32
        )

    flat = (int(np.prod(returns.shape[: returns.ndim - gamma_ndim])), -1)
    return jax.vmap(at_one_gamma, 1, 1)(returns.reshape(flat), bounds.reshape(flat)).reshape(
        returns.shape
    )


def crossings(mdp: MDP, policy_a: Any, policy_b: Any) -> np.ndarray:
    """The gammas between 0 and 0.99999 at which the two expected returns change order, ascending.

    Changes are sought between 256 gammas, spaced evenly in log(gamma / (1 - gamma)), and then
    narrowed down as far as the error bounds allow. Two within one step of that grid cancel.
    """
    pair = np.stack([_as_probabilities(mdp, policy) for policy in (policy_a, policy_b)])

    def changes(gammas: np.ndarray) -> list[tuple[float, float]]:
        result = evaluate(mdp, pair, gammas, rtol=0.0, throw=False)
        (first, second), bounds = np.asarray(result.expected_return), np.asarray(result.error_bound)
        certain = np.abs(first - second) > bounds.sum(axis=0)
        gammas, ahead = gammas[certain], (first > second)[certain]
        return [(gammas[k], gammas[k + 1]) for k in np.flatnonzero(ahead[:-1] != ahead[1:])]

    grid = scipy.special.expit(np.linspace(-7, scipy.special.logit(0.99999), _GRID))
    grid[0] = 0
    brackets = changes(grid)
    for _ in range(_REFINEMENTS):
        narrower = [
            inner
            for bracket in brackets
            for inner in changes(np.linspace(*bracket, _GRID)) or [bracket]
        ]
        if narrower == brackets:
            break
        brackets = narrower
    return np.array([(low + high) / 2 for low, high in brackets])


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
