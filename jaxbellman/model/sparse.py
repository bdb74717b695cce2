"""Sparse storage: a list of outcomes for each pair, of any length."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxbellman.model.chains import ChainForm, EdgeForm, MixedForm, SelectedForm
from jaxbellman.model.flows import SparseFlowForm
from jaxbellman.model.graph import Graph
from jaxbellman.model.listed import Grouping, ListedStructure
from jaxbellman.numerics import runs
from jaxbellman.numerics.arrays import AnyArray, namespace, pytree, static, take, total
from jaxbellman.numerics.sparse_rows import Pattern, SparseRows

_MOST_FUSED_TERMS = 64


@pytree
class SparseStorage:
    probabilities: Float[AnyArray, "N"]  # of each outcome
    rows: SparseRows  # pairs by states, without the outcomes that end the episode
    n_actions: int = static()

    def listing(self) -> tuple[AnyArray, ...]:
        return (self.probabilities,)

    def expect(self, values: AnyArray, careful: bool = False) -> AnyArray:
        return (self.rows @ values).reshape(-1, self.n_actions, *values.shape[1:])

    def expect_under(self, policy: AnyArray, values: AnyArray, careful: bool) -> AnyArray:
        policy = policy[..., None]
        if self.rows.spill or self.n_actions * self.rows.width > _MOST_FUSED_TERMS:
            return total(policy * self.expect(values), axis=1)
        # Action by action, the whole backup is one pass and q is never stored.
        columns, weights = self.by_state()
        terms = (
            policy[:, action] * (SparseRows(columns[:, action], weights[:, action]) @ values)
            for action in range(self.n_actions)
        )
        return sum(terms, next(terms))

    def edge_weights(self, graph: Graph, policy: AnyArray) -> AnyArray:
        assert graph.outcomes is not None
        return graph.outcomes.fill(self.probabilities) @ policy.reshape(-1, policy.shape[-1])

    def by_state(self) -> tuple[Int[AnyArray, "S A W"], Float[AnyArray, "S A W"]]:
        """Successors and their probabilities. Complete only where no row spills."""
        shape = (-1, self.n_actions, self.rows.width)
        return self.rows.columns.reshape(shape), self.rows.weights.reshape(shape)

    def roundings(self, careful: bool) -> int:
        return self.rows.roundings


@dataclasses.dataclass(frozen=True)
class _Block(Grouping):
    """Some states' outcomes on the host, where they need no padding."""

    by_pair: runs.Runs
    n_actions: int

    def sum_outcomes(self, per_outcome: np.ndarray) -> np.ndarray:
        return self.by_pair.sums(per_outcome).reshape(-1, self.n_actions)

    def spread(self, per_pair: np.ndarray) -> np.ndarray:
        return self.by_pair.spread(per_pair)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseStructure(ListedStructure):
    """Outcomes are ordered by pair. Two of one pair may lead to the same state."""

    starts: Int[np.ndarray, "S*A+1"]  # of each pair's outcomes, and their end
    next_states: Int[np.ndarray, "N"]
    done: Bool[np.ndarray, "N"]

    @functools.cached_property
    def pairs(self) -> Int[np.ndarray, "N"]:
        """state * n_actions + action"""
        return np.arange(self.available.size, dtype=np.int32).repeat(self.outcome_counts())

    @functools.cached_property
    def pattern(self) -> Pattern:
        return Pattern.of(self.outcome_counts(), self.next_states)

    def sum_outcomes(self, per_outcome: AnyArray) -> AnyArray:
        return self.pattern.fill(per_outcome).row_sums().reshape(self.available.shape)

    def spread(self, per_pair: AnyArray) -> AnyArray:
        return take(per_pair.reshape(-1), self.pairs)

    @property
    def can_split(self) -> bool:
        is_short = self.pattern.entries is None or self.pattern.width <= runs.LONGEST_UNEVEN
        return is_short and not self.pattern.spill

    def block(self, states: slice) -> tuple[Grouping, slice]:
        if not self.can_split:
            return self, slice(None)
        starts = self.starts[states.start * self.n_actions : states.stop * self.n_actions + 1]
        by_pair = runs.Runs(starts - starts[0], self.pattern.width)
        return _Block(by_pair, self.n_actions), slice(starts[0], starts[-1])

    def locate(self, outcomes: AnyArray) -> tuple[AnyArray, ...]:
        pairs, next_states, done = (
            take(column, outcomes) for column in (self.pairs, self.next_states, self.done)
        )
        return *divmod(pairs, self.n_actions), next_states, done

    def outcome_counts(self) -> np.ndarray:
        return np.diff(self.starts)

    def store(self, probabilities: AnyArray) -> SparseStorage:
        xp = namespace(probabilities)
        continuing = xp.where(self.done, 0, probabilities) if self.done.any() else probabilities
        return SparseStorage(probabilities, self.pattern.fill(continuing), self.n_actions)

    def mixed_form(self) -> ChainForm:
        return MixedForm(gathered=self.pattern.n_slots, multiplied=0)

    def flow_form(self) -> ChainForm:
        return SparseFlowForm(self._arrivals)

    @functools.cached_property
    def _arrivals(self) -> Pattern:
        outcomes = np.flatnonzero(~self.done).astype(np.int32)
        outcomes = outcomes[np.argsort(self.next_states[outcomes], kind="stable")]
        lengths = np.bincount(self.next_states[outcomes], minlength=self.n_states)
        return Pattern.of(lengths, self.pairs[outcomes], outcomes)

    def explicit_form(self, deterministic: bool) -> ChainForm:
        if deterministic and self.pattern.spill is None:
            return SelectedForm(self.n_states, self.pattern.width)
        return EdgeForm(self.graph)

    @functools.cached_property
    def graph(self) -> Graph:  # pyright: ignore[reportIncompatibleMethodOverride]
        (outcomes,) = np.nonzero(~self.done)
        sources = self.pairs[outcomes].astype(np.int64) // self.n_actions
        keys = sources * self.n_states + self.next_states[outcomes]
        order = np.argsort(keys, kind="stable")
        keys, outcomes = keys[order], outcomes[order].astype(np.int32)
        (starts,) = np.nonzero(np.diff(keys, prepend=-1))
        by_edge = Pattern.of(np.diff(starts, append=len(keys)), self.pairs[outcomes], outcomes)
        return Graph.of(self.n_states, *np.divmod(keys[starts], self.n_states), by_edge)

    @property
    def sum_roundings(self) -> int:
        return self.pattern.roundings

    @property
    def can_end(self) -> bool:
        return super().can_end or bool(self.done.any())
