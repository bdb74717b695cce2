"""Policies as compiled code sees them: checked, normalised, and with any batch on the last axis."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbellman.model.tables import Tables, row_tolerance
from jaxbellman.numerics.arrays import align, constant, largest, pytree, static, total


@pytree
class Stochastic:
    probabilities: Float[Array, "S A *B"]  # zero at terminal states

    def average(self, per_pair: Float[Array, "S A"]) -> Float[Array, "S *B"]:
        return total(self.probabilities * align(per_pair, self.probabilities), axis=1)

    def only_in(self, states: Bool[Array, "S *B"]) -> "Stochastic":
        """The policy that acts in these states, and elsewhere ends the episode."""
        return Stochastic(jnp.where(states[:, None], self.probabilities, 0))


@pytree
class Deterministic:
    actions: Int[Array, "S *B"]
    n_actions: int = static()
    acts: Bool[Array, "S *B"] | None = None

    @property
    def probabilities(self) -> Float[Array, "S A *B"]:
        actions = self.actions if self.acts is None else jnp.where(self.acts, self.actions, -1)
        return jax.nn.one_hot(actions, self.n_actions, axis=1, dtype=jnp.float64)

    def average(self, per_pair: Array) -> Array:
        chosen = self.select(per_pair)
        return chosen if self.acts is None else jnp.where(align(self.acts, chosen), chosen, 0)

    def select(self, per_pair: Array) -> Array:
        """The chosen action's part [S, *B, ...] of an array [S, A, ...]."""
        states = align(jnp.arange(len(self.actions), dtype=jnp.int32), self.actions)
        return per_pair.at[states, self.actions].get(mode="promise_in_bounds")

    def only_in(self, states: Bool[Array, "S *B"]) -> "Deterministic":
        return Deterministic(self.actions, self.n_actions, states)


Policy = Stochastic | Deterministic


def read_policy(model: Tables, raw: Array) -> tuple[Policy, Float[Array, "*B"]]:
    """A policy [S, A, *B] or [S, *B], and its defect: how far a row of P_pi sums from 1.

    The defect is infinite for a negative probability or an action that cannot be taken.
    """
    read = _read_stochastic if jnp.issubdtype(raw.dtype, jnp.floating) else _read_deterministic
    policy, chain_row_sums, allowed = read(model, raw)
    defects = jnp.where(allowed, jnp.abs(constant(chain_row_sums) - 1), jnp.inf)
    return policy, largest(jnp.where(align(model.live, defects), defects, 0))


def is_valid(defect: Array, raw: Array) -> Bool[Array, "*B"]:
    return defect <= row_tolerance(raw.dtype)


def _read_stochastic(model: Tables, raw: Array) -> tuple[Policy, Array, Array]:
    raw = jnp.where(align(model.live, raw), raw.astype(jnp.float64), 0)
    # The sums are constants to differentiation, so the gradient is occupancy times q.
    sums = constant(total(raw, axis=1))
    policy = Stochastic(raw * (1 / jnp.where(sums > 0, sums, 1))[:, None])
    # A row of P sums to 1 if its pair is available, as `model.valid` holds, and otherwise to 0.
    moved = raw * align(model.available.astype(raw.dtype), raw)
    return policy, total(moved, axis=1), total(jnp.abs(raw) - moved, axis=1) == 0


def _read_deterministic(model: Tables, raw: Array) -> tuple[Policy, Array, Array]:
    raw = raw.astype(jnp.int64)
    in_range = (raw >= 0) & (raw < model.n_actions)
    policy = Deterministic(jnp.where(in_range, raw, 0).astype(jnp.int32), model.n_actions)
    return policy, policy.select(model.available).astype(float), in_range
