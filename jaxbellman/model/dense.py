"""Dense storage: an array P[s, a, s']."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxbellman.model.chains import ChainForm, MatrixForm, MixedForm
from jaxbellman.model.flows import DenseFlowForm
from jaxbellman.model.graph import Graph
from jaxbellman.model.listed import Grouping, ListedStructure
from jaxbellman.model.strips import StripForm
from jaxbellman.numerics.arrays import AnyArray, namespace, pytree, total, total_roundings
from jaxbellman.numerics.blocked import blocked_product, blocked_roundings

_MOST_STATES_WITH_GRAPH = 128


@pytree
class DenseStorage:
    probabilities: Float[AnyArray, "S A S"]

    def listing(self) -> tuple[AnyArray, ...]:
        return (self.probabilities,)

    def expect(self, values: AnyArray, careful: bool = False) -> AnyArray:
        n_states, n_actions, _ = self.probabilities.shape
        multiply = blocked_product if careful else jnp.matmul
        # One product serves every policy and gamma, so P_pi is never formed.
        flat = multiply(self.probabilities.reshape(-1, n_states), values.reshape(n_states, -1))
        return flat.reshape(n_states, n_actions, *values.shape[1:])

    def expect_under(self, policy: AnyArray, values: AnyArray, careful: bool) -> AnyArray:
        return total(policy[..., None] * self.expect(values, careful), axis=1)

    def edge_weights(self, graph: Graph, policy: AnyArray) -> AnyArray:
        weights = total(self.probabilities[..., None] * policy[:, :, None], axis=1)
        return weights.reshape(graph.n_edges, -1)

    def roundings(self, careful: bool) -> int:
        n_states = len(self.probabilities)
        return blocked_roundings(n_states) if careful else n_states


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DenseStructure(ListedStructure):
    """Every state is an outcome of every pair."""

    def sum_outcomes(self, per_outcome: AnyArray) -> AnyArray:
        return total(per_outcome, axis=2)

    def spread(self, per_pair: AnyArray) -> AnyArray:
        return per_pair[..., None]

    def block(self, states: slice) -> tuple[Grouping, slice]:
        return self, states

    def locate(self, outcomes: AnyArray) -> tuple[AnyArray, ...]:
        pairs, next_states = divmod(outcomes, self.n_states)
        done = namespace(outcomes).zeros(np.shape(outcomes), bool)
        return *divmod(pairs, self.n_actions), next_states, done

    def outcome_counts(self) -> np.ndarray:
        return np.full(self.available.size, self.n_states)

    def store(self, probabilities: AnyArray) -> DenseStorage:
        return DenseStorage(probabilities)

    def mixed_form(self) -> ChainForm:
        return MixedForm(gathered=0, multiplied=self.n_states**2 * self.n_actions)

    def flow_form(self) -> ChainForm:
        return DenseFlowForm(self.n_states**2 * self.n_actions)

    def explicit_form(self, deterministic: bool) -> ChainForm:
        return MatrixForm(self.n_states, 1 if deterministic else self.n_actions)

    def strip_form(self, n_policies: int, n_gammas: int) -> ChainForm | None:
        strips = StripForm(self.n_states, self.n_actions)
        return strips if strips.beats_q(n_policies, n_gammas) else None

    @functools.cached_property
    def graph(self) -> Graph | None:  # pyright: ignore[reportIncompatibleMethodOverride]
        if self.n_states > _MOST_STATES_WITH_GRAPH:
            return None
        return Graph.of(self.n_states, *np.divmod(np.arange(self.n_states**2), self.n_states))

    @property
    def sum_roundings(self) -> int:
        return total_roundings(self.n_states)
