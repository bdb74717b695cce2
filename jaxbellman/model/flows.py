"""The transpose of P_pi, never formed: mass is split by the policy, then moved to successors."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbellman.model.chains import Chain, ChainForm, Values, Work
from jaxbellman.model.policy import Policy
from jaxbellman.model.tables import Tables
from jaxbellman.numerics.arrays import pytree, static
from jaxbellman.numerics.blocked import blocked_product, blocked_roundings
from jaxbellman.numerics.sparse_rows import Pattern, SparseRows


def _by_pair(policy: Float[Array, "S A B"], mass: Values) -> Float[Array, "S*A B G"]:
    return (policy[..., None] * mass[:, None]).reshape(-1, *mass.shape[1:])


@pytree
class DenseFlow(Chain):
    transitions: Float[Array, "S*A S"]
    policy: Float[Array, "S A B"]

    def expect(self, values: Values, careful: bool = False) -> Values:
        multiply = blocked_product if careful else jnp.matmul
        mass = _by_pair(self.policy, values).reshape(len(self.transitions), -1)
        return multiply(mass.T, self.transitions).T.reshape(values.shape)

    def roundings(self, careful: bool = False) -> int:
        n_pairs = len(self.transitions)
        return 1 + (blocked_roundings(n_pairs) if careful else n_pairs)


@pytree
class SparseFlow(Chain):
    arrivals: SparseRows  # states by pairs
    policy: Float[Array, "S A B"]

    def expect(self, values: Values, careful: bool = False) -> Values:
        return self.arrivals @ _by_pair(self.policy, values)

    def roundings(self, careful: bool = False) -> int:
        return 1 + self.arrivals.roundings


@pytree
class DenseFlowForm(ChainForm):
    multiplied: int = static()

    def build(self, model: Tables, policy: Policy) -> DenseFlow:
        return DenseFlow(
            model.storage.probabilities.reshape(-1, model.n_states), policy.probabilities
        )

    @property
    def work(self) -> Work:
        return Work(multiplied=self.multiplied)


@pytree
class SparseFlowForm(ChainForm):
    arrivals: Pattern  # its entries are the outcomes that do not end the episode

    def build(self, model: Tables, policy: Policy) -> SparseFlow:
        return SparseFlow(self.arrivals.fill(model.storage.probabilities), policy.probabilities)

    @property
    def work(self) -> Work:
        return Work(gathered=self.arrivals.n_slots)
