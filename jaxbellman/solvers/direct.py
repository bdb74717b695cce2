"""Solve by factorising I - gamma P for each policy and gamma."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbellman.model.chains import ChainForm, Values
from jaxbellman.numerics.arrays import pytree, static
from jaxbellman.solvers.base import Goal, Proposal, Solver

Inverse = Callable[[Values], Values]
Result = TypeVar("Result")


class Factoriser(abc.ABC):
    """A pytree that knows one way to factorise."""

    name: ClassVar[str]
    form: Any  # the `ChainForm` that it needs

    @abc.abstractmethod
    def with_inverse(
        self, chain: Any, gammas: Float[Array, "B G"], use: Callable[[Inverse], Result]
    ) -> Result:
        """Call `use` with the map b -> (I - gamma P)^-1 b, which is valid until it returns."""

    def solve(self, chain: Any, gammas: Float[Array, "B G"], source: Values) -> Values:
        return self.with_inverse(chain, gammas, lambda inverse: inverse(source))

    def on_columns(self, inverse: Inverse, sources: Float[Array, "S B G D"]) -> Array:
        return jax.vmap(inverse, 3, 3)(sources)


class Factorising(Solver):
    factoriser: Factoriser

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.factoriser.name

    @property
    def form(self) -> ChainForm:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.factoriser.form


@pytree
class Direct(Factorising):
    factoriser: Factoriser
    gammas_at_once: int = static()
    repeats: int = static(default=1)  # each gamma comes so often in a row, with other sources

    def solve(self, chain: Any, gammas: Array, source: Values, goal: Goal) -> Proposal:
        def solve_group(gammas: Array, source: Values) -> Values:
            if self.repeats == 1:
                return self.factoriser.solve(chain, gammas, source)
            columns = source.reshape(*source.shape[:2], -1, self.repeats)
            solved = self.factoriser.with_inverse(
                chain,
                gammas[:, :: self.repeats],
                lambda inverse: self.factoriser.on_columns(inverse, columns),
            )
            return solved.reshape(source.shape)

        values = by_gamma_groups(solve_group, gammas, source, self.gammas_at_once * self.repeats)
        return Proposal(values, jnp.minimum(goal.steps_left, 1))


def by_gamma_groups(
    solve: Callable[[Array, Values], Values], gammas: Array, source: Values, group: int
) -> Values:
    """`solve(gammas, source)` for at most `group` gammas at a time, which bounds its memory."""
    n_gammas = gammas.shape[1]
    if n_gammas <= group:
        return solve(gammas, source)

    def solve_group(index: Array, values: Values) -> Values:
        start = jnp.minimum(index * group, n_gammas - group)  # the last group overlaps
        part = solve(
            jax.lax.dynamic_slice_in_dim(gammas, start, group, axis=1),
            jax.lax.dynamic_slice_in_dim(source, start, group, axis=2),
        )
        return jax.lax.dynamic_update_slice_in_dim(values, part, start, axis=2)

    return jax.lax.fori_loop(0, -(-n_gammas // group), solve_group, jnp.zeros_like(source))
