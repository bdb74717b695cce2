"""The numbers that computations read, derived from a model's probabilities and rewards."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxbellman.model.structure import Storage
from jaxbellman.numerics.arrays import AnyArray, pytree, static


@pytree
class Tables:
    """Float64 and normalised. A pair that cannot be taken has zeros throughout."""

    storage: Storage
    rewards: Float[AnyArray, "S A"]  # expected
    magnitudes: Float[AnyArray, "S A"]  # expected absolute rewards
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
