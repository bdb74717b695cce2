"""Whether undiscounted values are optimal, decided on the host.

An upper bound is any w that no action improves on. Among states that can circle for free, w must be
one number and at least 0; elsewhere it needs a margin beyond rounding, which a small bonus gives.
A value of -inf is optimal if no policy surely gets away, and every way of staying loses on average.
"""

import dataclasses
import functools

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from jaxbellman.analysis import components
from jaxbellman.analysis.components import Pairs, States
from jaxbellman.evaluation.classes import without_rounding
from jaxbellman.model.structure import PairMatrix
from jaxbellman.numerics.arrays import UNIT_ROUNDOFF
from jaxbellman.solvers import ordering

_MOST_BACKUPS = 200_000
_BACKUPS_PER_LEAP = 200

Values = Float[np.ndarray, "S"]


@dataclasses.dataclass(frozen=True)
class Review:
    matrix: PairMatrix
    available: Pairs
    rewards: Float[np.ndarray, "S A"]
    magnitudes: Float[np.ndarray, "S A"]
    roundings: int  # in the rewards and probabilities

    def better_actions(self, values: Values, error: float) -> Int[np.ndarray, "S"]:
        """Changes that gain only when they are made together, with -1 for other states."""
        _, circling = self._free_loops
        circles = circling.any(axis=1) & ~(values >= -4 * error)
        actions = np.where(circles, circling.argmax(axis=1), -1)
        lost = ~(values > -np.inf)
        if circles.any() or not lost.any():
            return actions
        return components.sure_actions(self.matrix, self.available, targets=~lost)

    def headroom(self, values: Values) -> float:
        """A bound on how far the optimal values lie above these, or infinity if none is found."""
        lost, finite = values == -np.inf, np.isfinite(values)
        allowed = self.available & finite[:, None] & ~self._may_reach(lost)
        if np.isnan(values).any() or (allowed & self._may_reach(~finite)).any():
            return np.inf
        if lost.any() and not self._staying_loses(lost):
            return np.inf
        return self._gap(np.where(finite, values, 0), allowed)

    def _gap(self, values: Values, allowed: Pairs) -> float:
        groups, circling = self._free_loops
        leaving = allowed & ~circling
        least = np.where(circling.any(axis=1) | ~allowed.any(axis=1), 0, -np.inf)

        def level(candidates: Values) -> Values:
            return _largest_in_group(groups, np.maximum(candidates, least))

        upper = level(values)
        too_far = max(np.abs(values).max(), self.magnitudes[allowed].max(initial=0)) / 2
        for count in range(1, _MOST_BACKUPS):
            slack = self._slack(np.abs(upper).max())
            q, gap = self._q(upper, leaving) + slack, float((upper - values).max())
            if gap > too_far:
                break
            if (q <= upper[:, None]).all():
                return gap
            raised = q + 2 * slack
            if count % _BACKUPS_PER_LEAP == 0:
                upper = level(upper + self._rise(raised, upper, moving=least < 0))
            upper = np.maximum(upper, level(raised.max(axis=1)))
        return np.inf

    def _rise(self, q: np.ndarray, upper: Values, moving: States) -> Values:
        """Where endless backups under the best actions would lead, if that is cheap to find."""
        (states,), rise = np.nonzero(moving), np.zeros(len(upper))
        chain = self.matrix.steps[states * q.shape[1] + q[states].argmax(axis=1)][:, states]
        if chain.nnz and ordering.estimate_fill(chain).products < _MOST_BACKUPS * chain.nnz:
            system = scipy.sparse.eye_array(len(states)) - (1 - 1e-12) * chain
            rise[states] = ordering.factorise(system).solve((q.max(axis=1) - upper)[states])
        return np.maximum(rise, 0)

    def _staying_loses(self, states: States) -> bool:
        """For any h, no way of staying gains more in a step than the largest r + P h - h."""
        groups, staying = components.end_components(self.matrix, self.available & states[:, None])
        if (self._signs[staying] <= 0).all():  # none is free, or its values would be 0
            return True
        inside, relative = staying.any(axis=1), np.zeros(len(states))
        for _ in range(_MOST_BACKUPS):
            q = self._q(relative, staying) + self._slack(np.abs(relative).max())
            gains = np.where(inside, q.max(axis=1) - relative, 0)
            if (gains[inside] < 0).all():
                return True
            if (_largest_in_group(groups, -gains)[inside] <= 0).any():
                break
            relative += gains / 2  # half steps, or a periodic chain would never settle
        return False

    @functools.cached_property
    def _free_loops(self) -> tuple[np.ndarray, Pairs]:
        return components.end_components(self.matrix, self.available & (self._signs == 0))

    @property
    def _signs(self) -> Float[np.ndarray, "S A"]:
        return np.sign(without_rounding(self.rewards, self.magnitudes))

    def _q(self, values: Values, pairs: Pairs) -> Float[np.ndarray, "S A"]:
        expected = (self.matrix.steps @ values).reshape(pairs.shape)
        return np.where(pairs, self.rewards + expected, -np.inf)

    def _slack(self, size: float) -> Float[np.ndarray, "S A"]:
        """How far each computed q may be from the true one, for values up to this size."""
        rounding = self.roundings + np.diff(self.matrix.steps.indptr).max()
        return rounding * UNIT_ROUNDOFF * (self.magnitudes + 2 * size)

    def _may_reach(self, states: States) -> Pairs:
        return (self.matrix.steps @ states > 0).reshape(self.available.shape)


def _largest_in_group(groups: np.ndarray, values: Values) -> Values:
    largest = np.full(len(values), -np.inf)
    np.maximum.at(largest, groups, values)
    return largest[groups]
