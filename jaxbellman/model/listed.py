"""What all structures have in common whose outcomes are listed, each with its own probability."""

import abc
import dataclasses

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxbellman.errors import InvalidInputError
from jaxbellman.model import checks
from jaxbellman.model.arguments import first
from jaxbellman.model.structure import PairMatrix, Sampler, Step, Storage, Structure, Transitions
from jaxbellman.model.tables import Tables, is_stochastic
from jaxbellman.numerics.arrays import AnyArray, constant, has_tracer, namespace
from jaxbellman.numerics.choosing import Chooser


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ListedStructure(Structure):
    """Rewards are per pair, [S, A], or per outcome, like the probabilities."""

    @abc.abstractmethod
    def sum_outcomes(self, per_outcome: AnyArray) -> AnyArray:
        """Sums [S, A] over the outcomes of each pair."""

    @property
    @abc.abstractmethod
    def sum_roundings(self) -> int:
        """The most roundings that one term of `sum_outcomes` meets."""

    @abc.abstractmethod
    def spread(self, per_pair: AnyArray) -> AnyArray:
        """Give each outcome the number of its pair."""

    @abc.abstractmethod
    def locate(self, outcomes: AnyArray) -> tuple[AnyArray, ...]:
        """The state, action, next state and done flag of outcomes, given by flat index."""

    @abc.abstractmethod
    def outcome_counts(self) -> np.ndarray:
        """Of each pair. Its outcomes lie side by side."""

    @abc.abstractmethod
    def store(self, probabilities: AnyArray) -> Storage:
        """Arrange the outcomes' probabilities for fast products."""

    def tabulate(self, probabilities: AnyArray, rewards: AnyArray, initial: AnyArray) -> Tables:
        xp = namespace(probabilities, rewards, initial)
        probabilities, rewards, initial = (
            xp.asarray(array, dtype=xp.float64) for array in (probabilities, rewards, initial)
        )
        per_pair = rewards.ndim == 2
        available = self.available & ~xp.isneginf(rewards) if per_pair else self.available
        probabilities = xp.where(self.spread(available), probabilities, 0)
        sums = self.sum_outcomes(probabilities)
        matters = available if per_pair else probabilities != 0
        valid = (
            xp.all(probabilities >= 0)
            & xp.all(is_stochastic(sums, self.tolerance) | ~available)
            & xp.all(xp.isfinite(rewards) | ~matters)
            & xp.all(available.any(axis=1) | self.terminal)
            & xp.all(initial >= 0)
            & is_stochastic(initial.sum(), self.tolerance)
        )

        # Rounding is no parameter, but weights under normalize=True are differentiated in full.
        divisor = constant if self.tolerance < np.inf else lambda sums: sums
        probabilities = probabilities / self.spread(divisor(xp.where(sums > 0, sums, 1)))
        initial = initial / divisor(initial.sum())
        rewards = xp.where(xp.isfinite(rewards), rewards, 0)
        if per_pair:
            expected = xp.where(available, rewards, 0)
            magnitudes = abs(expected)
        else:
            expected = self.sum_outcomes(probabilities * rewards)
            magnitudes = self.sum_outcomes(probabilities * abs(rewards))
        return Tables(
            storage=self.store(probabilities),
            rewards=expected,
            magnitudes=magnitudes,
            row_sums=self.sum_outcomes(probabilities),
            available=xp.asarray(available),
            live=xp.asarray(~self.terminal),
            initial=initial,
            valid=xp.asarray(valid),
            roundings=self.sum_roundings * (1 if per_pair else 2) + 2,
            can_end=self.can_end,
        )

    def tidy(self, tables: Tables, rewards: AnyArray) -> tuple[AnyArray, AnyArray]:
        return tables.storage.listing()[0], tables.rewards if rewards.ndim == 2 else rewards.copy()

    def transitions(self, probabilities: np.ndarray, rewards: np.ndarray) -> Transitions:
        outcomes = np.flatnonzero(probabilities)
        state, action, next_state, done = self.locate(outcomes)
        reward = rewards[state, action] if rewards.ndim == 2 else rewards.flat[outcomes]
        return Transitions(state, action, next_state, probabilities.flat[outcomes], reward, done)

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
