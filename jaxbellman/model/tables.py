"""The numbers that computations read, derived from a model's probabilities and rewards."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxbellman.model.structure import Storage, Structure
from jaxbellman.numerics.arrays import AnyArray, constant, namespace, pytree, static


@pytree
class Tables:
    """Float64 and normalised. A pair that cannot be taken has zeros throughout."""

    storage: Storage
    rewards: Float[AnyArray, "S A"]  # expected
    magnitudes: Float[AnyArray, "S A"]  # expected absolute rewards
    row_sums: Float[AnyArray, "S A"]  # of the normalised probabilities, ending outcomes included
    available: Bool[AnyArray, "S A"]
    live: Bool[AnyArray, "S"]  # not terminal
    initial: Float[AnyArray, "S"]
    valid: Bool[AnyArray, ""]
    roundings: int = static()  # the most that a probability or a reward has met
    can_end: bool = static()

    @property
    def allowed(self) -> Bool[AnyArray, "S A"]:
        """The available pairs, and every action of a terminal state."""
        return self.available | ~self.live[:, None]

    @property
    def n_states(self) -> int:
        return self.rewards.shape[0]

    @property
    def n_actions(self) -> int:
        return self.rewards.shape[1]


def row_tolerance(dtype: Any) -> float:
    """How far from 1 a distribution of this type may sum and still be renormalised."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return 1e-5
    return max(1e-5, 2 * float(jnp.finfo(dtype).eps))


def is_stochastic(sums: AnyArray, tolerance: float) -> AnyArray:
    return (abs(sums - 1) <= tolerance) & (sums > 0) & (sums < np.inf)


def tabulate(
    structure: Structure, probabilities: AnyArray, rewards: AnyArray, initial: AnyArray
) -> Tables:
    """The tables, in NumPy for NumPy input and else in JAX.

    `rewards` is per pair, [S, A], or per outcome, like `probabilities`.
    """
    xp = namespace(probabilities, rewards, initial)
    probabilities, rewards, initial = (
        xp.asarray(array, dtype=xp.float64) for array in (probabilities, rewards, initial)
    )
    per_pair = rewards.ndim == 2
    available = structure.available & ~xp.isneginf(rewards) if per_pair else structure.available
    probabilities = xp.where(structure.spread(available), probabilities, 0)
    sums = structure.sum_outcomes(probabilities)
    matters = available if per_pair else probabilities != 0
    valid = (
        xp.all(probabilities >= 0)
        & xp.all(is_stochastic(sums, structure.tolerance) | ~available)
        & xp.all(xp.isfinite(rewards) | ~matters)
        & xp.all(available.any(axis=1) | structure.terminal)
        & xp.all(initial >= 0)
        & is_stochastic(initial.sum(), structure.tolerance)
    )

    # Rounding is no parameter, but weights under normalize=True are differentiated in full.
    divisor = constant if structure.tolerance < np.inf else lambda sums: sums
    probabilities = probabilities / structure.spread(divisor(xp.where(sums > 0, sums, 1)))
    initial = initial / divisor(initial.sum())
    rewards = xp.where(xp.isfinite(rewards), rewards, 0)
    if per_pair:
        expected = xp.where(available, rewards, 0)
        magnitudes = abs(expected)
    else:
        expected = structure.sum_outcomes(probabilities * rewards)
        magnitudes = structure.sum_outcomes(probabilities * abs(rewards))
    return Tables(
        storage=structure.store(probabilities),
        rewards=expected,
        magnitudes=magnitudes,
        row_sums=structure.sum_outcomes(probabilities),
        available=xp.asarray(available),
        live=xp.asarray(~structure.terminal),
        initial=initial,
        valid=xp.asarray(valid),
        roundings=structure.sum_roundings * (1 if per_pair else 2) + 2,
        can_end=structure.can_end,
    )
