"""A dense P_pi, formed a few rows at a time so that they stay in a CPU's cache.

For G gammas a product takes (A + G) S^2 multiplications, where one through q takes A G S^2.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbellman.model.chains import Chain, ChainForm, Values, Work
from jaxbellman.model.policy import Policy
from jaxbellman.model.tables import Tables
from jaxbellman.numerics.arrays import pytree, recomputed, static

_HEIGHT = 24
_FEWEST_STATES, _FEWEST_POLICIES = 128, 16
_SLOWNESS = 4  # of these thin products, beside one large one


@pytree
class StripChain(Chain):
    transitions: Float[Array, "S A S"]
    policy: Float[Array, "S A B"]

    def expect(self, values: Values, careful: bool = False) -> Values:
        by_member, last = values.transpose(1, 2, 0), len(values) - _HEIGHT

        @recomputed
        def for_strip(start: Array) -> Values:
            policy, transitions = (
                jax.lax.dynamic_slice_in_dim(array, start, _HEIGHT)
                for array in (self.policy, self.transitions)
            )
            rows = jnp.einsum("sab,sat->bst", policy, transitions)
            return jnp.einsum("bst,bgt->sbg", rows, by_member)

        # The last strip overlaps, since XLA would copy the model to cut it into whole strips.
        strips = jax.lax.map(for_strip, jnp.arange(0, len(values), _HEIGHT).clip(max=last))
        return jnp.concatenate([strips.reshape(-1, *values.shape[1:])[:last], strips[-1]])

    def roundings(self, careful: bool = False) -> int:
        return sum(self.policy.shape[:2])


@pytree
class StripForm(ChainForm):
    n_states: int = static()
    n_actions: int = static()

    def build(self, model: Tables, policy: Policy) -> StripChain:
        (transitions,) = model.storage.listing()
        return StripChain(transitions, policy.probabilities)

    @property
    def work(self) -> Work:
        return Work(multiplied=self.n_states**2, built=self.n_states**2 * self.n_actions)

    def beats_q(self, n_policies: int, n_gammas: int) -> bool:
        is_large = self.n_states >= _FEWEST_STATES and n_policies >= _FEWEST_POLICIES
        return is_large and self.n_actions * n_gammas >= _SLOWNESS * (self.n_actions + n_gammas)
