"""The transpose of P_pi, never formed: mass is split by the policy, then moved to successors."""

import jax
from jaxtyping import Array, Float

from jaxbellman.model.chains import Chain, ChainForm, MixedChain, MixedForm, Values, Work
from jaxbellman.model.policy import Policy
from jaxbellman.model.tables import Tables
from jaxbellman.numerics.arrays import constant, pytree, static
from jaxbellman.numerics.blocked import blocked_roundings, rows_times
from jaxbellman.numerics.sparse_rows import Pattern, SparseRows


def _by_pair(policy: Float[Array, "S A B"], mass: Values) -> Float[Array, "S*A B G"]:
    return (policy[..., None] * mass[:, None]).reshape(-1, *mass.shape[1:])


@pytree
class DenseFlow(Chain):
    transitions: Float[Array, "S*A S"]
    policy: Float[Array, "S A B"]

    def expect(self, values: Values, careful: bool = False) -> Values:
        mass = _by_pair(self.policy, values).reshape(len(self.transitions), -1)
        return rows_times(mass.T, self.transitions, careful).T.reshape(values.shape)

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
        (transitions,) = model.storage.listing()
        return DenseFlow(transitions.reshape(-1, model.n_states), policy.probabilities)

    @property
    def work(self) -> Work:
        return Work(multiplied=self.multiplied)


@pytree
class SparseFlowForm(ChainForm):
    arrivals: Pattern  # its entries are the outcomes that do not end the episode

    def build(self, model: Tables, policy: Policy) -> SparseFlow:
        return SparseFlow(self.arrivals.fill(*model.storage.listing()), policy.probabilities)

    @property
    def work(self) -> Work:
        return Work(gathered=self.arrivals.n_slots)


@pytree
class DerivedFlow(Chain):
    """JAX's own transpose of the forward product, for a storage that lists nothing."""

    forward: MixedChain
    most_incoming: int = static()

    def expect(self, values: Values, careful: bool = False) -> Values:
        return jax.vjp(self.forward.expect, constant(values))[1](values)[0]

    def roundings(self, careful: bool = False) -> int:
        return self.most_incoming + self.forward.roundings()


@pytree
class DerivedFlowForm(ChainForm):
    forward: MixedForm
    most_incoming: int = static()

    def build(self, model: Tables, policy: Policy) -> Chain:
        return DerivedFlow(self.forward.build(model, policy), self.most_incoming)

    @property
    def work(self) -> Work:
        return self.forward.work
