"""What all structures have in common whose outcomes are listed, each with its own probability."""

import abc
import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxbellman.errors import InvalidInputError
from jaxbellman.model import checks
from jaxbellman.model.arguments import first
from jaxbellman.model.structure import PairMatrix, Sampler, Step, Storage, Structure, Transitions
from jaxbellman.model.tables import Tables, is_stochastic
from jaxbellman.numerics import host
from jaxbellman.numerics.arrays import AnyArray, constant, has_tracer, namespace, total
from jaxbellman.numerics.choosing import Chooser


class Grouping(abc.ABC):
    """Which outcomes belong to which pair."""

    @abc.abstractmethod
    def sum_outcomes(self, per_outcome: AnyArray) -> AnyArray:
        """Sums [S, A] over the outcomes of each pair."""

    @abc.abstractmethod
    def spread(self, per_pair: AnyArray) -> AnyArray:
        """Give each outcome the number of its pair."""


class _Rows(NamedTuple):
    probabilities: AnyArray
    expected: AnyArray  # rewards
    magnitudes: AnyArray
    valid: AnyArray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ListedStructure(Structure, Grouping):
    """Rewards are per pair, [S, A], or per outcome, like the probabilities."""

    @property
    @abc.abstractmethod
    def sum_roundings(self) -> int:
        """The most roundings that one term of `sum_outcomes` meets."""

    @abc.abstractmethod
    def locate(self, outcomes: AnyArray) -> tuple[AnyArray, ...]:
        """The state, action, next state and done flag of outcomes, given by flat index."""

    @abc.abstractmethod
    def outcome_counts(self) -> np.ndarray:
        """Of each pair. Its outcomes lie side by side."""

    @abc.abstractmethod
    def store(self, probabilities: AnyArray) -> Storage:
        """Arrange the outcomes' probabilities for fast products."""

    @abc.abstractmethod
    def block(self, states: slice) -> tuple[Grouping, slice]:
        """How the outcomes of these states are grouped, on the host, and where they lie.

        Its sums must be those of the whole to the last bit, since sweeps store a model's hash.
        """

    @property
    def can_split(self) -> bool:
        """Whether a block may be less than all states."""
        return True

    def tabulate(self, probabilities: AnyArray, rewards: AnyArray, initial: AnyArray) -> Tables:
        xp = namespace(probabilities, rewards, initial)
        per_pair = rewards.ndim == 2
        available = self.available & (rewards != -np.inf) if per_pair else self.available
        if xp is np:
            rows = self._normalise_by_blocks(available, probabilities, rewards)
        else:
            rows = self._normalise(self, available, jnp.asarray(probabilities), rewards)
        initial = xp.asarray(initial, dtype=xp.float64)
        valid = (
            rows.valid
            & xp.all((total(available, axis=1) != 0) | self.terminal)
            & xp.all(initial >= 0)
            & is_stochastic(initial.sum(), self.tolerance)
        )
        return Tables(
            storage=self.store(rows.probabilities),
            rewards=rows.expected,
            magnitudes=rows.magnitudes,
            available=xp.asarray(available),
            live=xp.asarray(~self.terminal),
            initial=initial / self._divisor(initial.sum()),
            valid=xp.asarray(valid),
            roundings=self.sum_roundings * (1 if per_pair else 2) + 2,
            can_end=self.can_end,
        )

    def _normalise(
        self, group: Grouping, available: AnyArray, probabilities: AnyArray, rewards: AnyArray
    ) -> _Rows:
        """Of all states in JAX, or of a block of them in NumPy."""
        xp, per_pair = namespace(probabilities), rewards.ndim == 2
        probabilities, rewards = (xp.asarray(a, dtype=xp.float64) for a in (probabilities, rewards))
        if not _surely(available):
            probabilities = xp.where(group.spread(available), probabilities, 0)
            rewards = xp.where(available, rewards, 0) if per_pair else rewards
        sums = group.sum_outcomes(probabilities)
        adds_up = is_stochastic(sums, self.tolerance) | ~available
        valid = xp.all(probabilities >= 0) & xp.all(adds_up)
        probabilities = probabilities / group.spread(self._divisor(sums))

        if not _surely(finite := xp.isfinite(rewards)):
            valid &= xp.all(finite if per_pair else finite | (probabilities == 0))
            rewards = xp.where(finite, rewards, 0)
        if per_pair:
            return _Rows(probabilities, rewards, abs(rewards), valid)
        paid = probabilities * rewards
        expected, magnitudes = group.sum_outcomes(paid), group.sum_outcomes(abs(paid))
        return _Rows(probabilities, expected, magnitudes, valid)

    def _normalise_by_blocks(
        self, available: np.ndarray, probabilities: np.ndarray, rewards: np.ndarray
    ) -> _Rows:
        normalised = host.empty(probabilities.shape)
        expected, magnitudes = host.empty(available.shape), host.empty(available.shape)
        valid = np.empty(self.n_states, bool)

        @np.errstate(all="ignore")  # a thread does not inherit this
        def fill(states: slice) -> None:
            group, outcomes = self.block(states)
            given = probabilities[outcomes], rewards[states if rewards.ndim == 2 else outcomes]
            normalised[outcomes], expected[states], magnitudes[states], valid[states] = (
                self._normalise(group, available[states], *given)
            )

        host.for_blocks(fill, self.n_states, probabilities.size if self.can_split else 0)
        return _Rows(normalised, expected, magnitudes, valid.all())

    def _divisor(self, sums: AnyArray) -> AnyArray:
        """Rounding is no parameter, but weights under normalize=True are differentiated in full."""
        sums = namespace(sums).where(sums > 0, sums, 1)
        return constant(sums) if self.tolerance < np.inf else sums

    def tidy(self, tables: Tables, rewards: AnyArray) -> tuple[AnyArray, AnyArray]:
        kept = tables.rewards if rewards.ndim == 2 else host.copy(rewards, np.float64)
        return tables.storage.listing()[0], kept

    def transitions(self, probabilities: np.ndarray, rewards: np.ndarray) -> Transitions:
        def describe(outcomes: np.ndarray) -> Transitions:
            state, action, next_state, done = self.locate(outcomes)
            chance = probabilities.take(outcomes)
            paid = rewards.take(state * self.n_actions + action if rewards.ndim == 2 else outcomes)
            return Transitions(state, action, next_state, chance, paid, done)

        probabilities, rewards = map(np.ascontiguousarray, (probabilities, rewards))
        return Transitions(*host.map_rows(describe, np.flatnonzero(probabilities != 0)))

    def pair_matrix(self, *listing: np.ndarray) -> PairMatrix:
        probabilities = listing[0].ravel()
        (outcomes,) = np.nonzero(probabilities > 0)
        state, action, next_state, done = self.locate(outcomes)
        pairs, n_pairs = state * self.n_actions + action, self.available.size
        steps = scipy.sparse.csr_array(
            (probabilities[outcomes[~done]], (pairs[~done], next_state[~done])),
            (n_pairs, self.n_states),
        )
        return PairMatrix(steps, np.bincount(pairs[done], minlength=n_pairs) > 0)

    def sampler(self, model: Tables, rewards: AnyArray) -> Sampler:
        chooser = Chooser.of(model.storage.listing()[0].ravel(), self.outcome_counts())

        def sample(states: AnyArray, actions: AnyArray, chances: AnyArray) -> Step:
            outcomes = chooser.choose(states * self.n_actions + actions, chances)
            _, _, next_states, done = self.locate(outcomes)
            paid = rewards[states, actions] if rewards.ndim == 2 else rewards.ravel()[outcomes]
            return Step(next_states, paid, done)

        return sample

    def reward_moments(self, model: Tables, rewards: AnyArray) -> tuple[AnyArray, Storage]:
        rewards = jnp.where(jnp.isfinite(rewards), rewards, 0).astype(float)
        rewards = self.spread(rewards) if rewards.ndim == 2 else rewards
        paid = model.storage.listing()[0] * rewards
        return self.sum_outcomes(paid * rewards), self.store(paid)

    def check(self, probabilities: AnyArray, rewards: AnyArray) -> None:
        if not has_tracer(probabilities):
            self._check_probabilities(probabilities)
        if not has_tracer(rewards):
            self._check_rewards(rewards)

    def _check_probabilities(self, probabilities: np.ndarray) -> None:
        wrong = ~((probabilities >= 0) & (probabilities < np.inf))
        wrong &= self.spread(self.available)
        self._refuse_outcomes(wrong, "probability", probabilities, "finite and at least 0")
        with np.errstate(invalid="ignore", over="ignore"):
            sums = np.where(self.available, self.sum_outcomes(probabilities), 1)
        checks.assert_stochastic(
            sums,
            self.tolerance,
            lambda pair: f"the probabilities of {self.place(*pair)}",
            " Pass normalize=True to rescale rows. Missing mass never ends an episode: use done= "
            "or terminal= for that, and available= for an action that cannot be taken.",
        )

    def _check_rewards(self, rewards: np.ndarray) -> None:
        rule = "finite, or -inf for an action that cannot be taken"
        wrong = ~np.isfinite(rewards)
        if rewards.ndim != 2:
            self._refuse_outcomes(wrong, "reward", rewards, rule)
        elif (wrong := wrong & self.available).any():
            pair = first(wrong)
            raise InvalidInputError(
                f"the reward of {self.place(*pair)} is {rewards[pair]}; it must be {rule}"
            )

    def _refuse_outcomes(self, wrong: np.ndarray, name: str, array: np.ndarray, rule: str) -> None:
        if wrong.any():
            outcome = np.argmax(wrong)
            state, action, next_state, _ = map(int, self.locate(np.asarray(outcome)))
            raise InvalidInputError(
                f"the {name} of {self.place(state, action)}, next {self.place(next_state)} "
                f"is {array.flat[outcome]}; it must be {rule}"
            )


def _surely(flags: AnyArray) -> bool:
    """Whether they are known to be all true, so that masking by them can be skipped."""
    return isinstance(flags, np.ndarray) and bool(flags.all())
