"""The closed form v = (I - gamma P)^-1 r, by a dense LU factorisation for each pair."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbellman.model.chains import ChainForm, ExplicitChain, Values
from jaxbellman.numerics.arrays import pytree, static
from jaxbellman.solvers.base import Goal, Proposal, Solver, by_gamma_groups, in_one_step


def closed_form(chain: Float[Array, "S S"], gamma: Array, source: Float[Array, "S"]) -> Array:
    return jnp.linalg.solve(jnp.eye(len(chain)) - gamma * chain, source)


@pytree
class LU(Solver):
    name: ClassVar[str] = "lu"
    form: ChainForm
    gammas_at_once: int = static()

    def solve(self, chain: ExplicitChain, gammas: Array, source: Values, goal: Goal) -> Proposal:
        matrices = chain.matrices()
        over_gammas = jax.vmap(closed_form, in_axes=(None, 0, 1), out_axes=1)
        over_both = jax.vmap(over_gammas, in_axes=(0, None, 1), out_axes=1)

        def solve_group(gammas: Array, source: Values) -> Values:
            return over_both(matrices, gammas, source)

        return in_one_step(by_gamma_groups(solve_group, gammas, source, self.gammas_at_once), goal)
