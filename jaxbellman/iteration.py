"""The textbook's objects, step by step: the induced chain, iterative evaluation and returns."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxbellman import inputs
from jaxbellman.errors import InvalidInputError
from jaxbellman.mapping import with_policies
from jaxbellman.model import arguments
from jaxbellman.model.chains import ChainForm, MatrixForm
from jaxbellman.model.mdp import MDP, tables_of
from jaxbellman.model.policy import Policy, is_valid, read_policy
from jaxbellman.model.tables import Tables
from jaxbellman.numerics import float64, host, memory
from jaxbellman.numerics.arrays import AnyArray, twice
from jaxbellman.operators import V, backup, one_bellman

_ZEROS_PER_ENTRY = 8  # that are mapped in the time it takes to compute one


def induced_chain(
    mdp: MDP, policy: Any
) -> tuple[Float[AnyArray, "*B S S"], Float[AnyArray, "*B S"]]:
    """P_pi and r_pi. P_pi leaves out ending transitions, and a terminal state's row is zero."""
    policy, shape = inputs.policies(mdp, policy)
    memory.require(
        16 * math.prod(shape) * mdp.n_states**2,
        f"P_pi as a dense array {[*shape, mdp.n_states, mdp.n_states]}",
        "`evaluate` and `bellman` never form it.",
    )
    inputs.check_policies(mdp, policy)
    if 0 in shape:
        return np.zeros((*shape, mdp.n_states, mdp.n_states)), np.zeros((*shape, mdp.n_states))
    form, whole = _explicit_form(mdp), (*shape, mdp.n_states, mdp.n_states)
    if isinstance(form, MatrixForm) or float64.is_traced(mdp, policy):
        matrices, rewards = float64.call(
            _induced_chain, mdp.operand, form, policy, as_entries=False
        )
        return matrices.reshape(whole), rewards
    entries, rewards = float64.call(_induced_chain, mdp.operand, form, policy, as_entries=True)
    matrices = _spread_out(mdp.n_states, *map(np.asarray, entries)).reshape(whole)
    return jax.device_put(matrices) if float64.enabled() else matrices, rewards


def _spread_out(
    n_states: int, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray
) -> Float[np.ndarray, "B*S*S"]:
    """From distinct edges. Mapping the pages that they touch is the cost, so all cores do it."""
    policies = np.arange(len(weights), dtype=np.int64)[:, None]
    cells, flat = ((policies * n_states + rows) * n_states + columns).ravel(), weights.ravel()
    matrices = np.zeros(len(weights) * n_states**2)

    def fill(part: slice) -> None:
        matrices[cells[part]] = flat[part]

    host.for_blocks(fill, len(cells), matrices.size // _ZEROS_PER_ENTRY)
    return matrices


def _explicit_form(mdp: MDP) -> ChainForm:
    if (form := mdp.structure.explicit_form(deterministic=False)) is None:
        raise InvalidInputError(
            "This needs P_pi itself, which is too large to store for this model"
        )
    return form


def _induced_chain(
    operand: Any, form: ChainForm, raw: Array, *, as_entries: bool
) -> tuple[Any, Array]:
    model, shape = tables_of(operand), inputs.batch_shape(raw)
    lanes = jnp.moveaxis(inputs.flat_batch(raw), 0, -1)
    policy, defect = read_policy(model, lanes)
    poison = jnp.where(model.valid & is_valid(defect, raw), 1, jnp.nan)
    chain, rewards = form.build(model, policy), (policy.average(model.rewards) * poison).T
    matrices = chain.entries() if as_entries else chain.matrices() * poison[:, None, None]
    return matrices, rewards.reshape(*shape, model.n_states)


def iterate(
    mdp: MDP,
    policy: Any,
    gamma: Any,
    steps: int,
    *,
    in_place: bool = False,
    initial_values: Any = None,
) -> Float[AnyArray, "*B_G steps+1 S"]:
    """The values before and after each of `steps` sweeps, from zero by default.

    With `in_place`, a sweep goes through the states in order and uses each new value at once.
    """
    steps = arguments.count("steps", steps, least=0)
    n_members = math.prod(inputs.policies(mdp, policy)[1]) * inputs.gammas(gamma).size
    memory.require(
        16 * n_members * (steps + 1) * mdp.n_states,
        f"The history of {steps:,} sweeps",
        "`evaluate` keeps only the last values.",
    )
    start = np.zeros(mdp.n_states) if initial_values is None else initial_values
    form = _explicit_form(mdp) if in_place else None
    floats = (steps + 1) * mdp.n_states + (form.work.stored if form else 0)
    history = _history(steps) if in_place or initial_values is not None else _partial_sums(steps)
    return with_policies(history, mdp, policy, gamma, start, "initial_values", form, floats=floats)


@functools.lru_cache(256)
def _history(steps: int) -> Callable[..., Array]:
    def history(
        model: Tables, policy: Policy, gamma: Array, start: V, form: ChainForm | None
    ) -> Array:
        if form is None:
            sweep = functools.partial(one_bellman, model, policy, gamma)
        else:
            sweep = _in_place_sweep(model, policy, gamma, form)
        start = jnp.where(model.live, start, 0) + 0 * gamma  # NaN if the input is not valid
        _, later = jax.lax.scan(lambda values, _: twice(sweep(values)), start, length=steps)
        return jnp.concatenate([start[None], later])

    return history


@functools.lru_cache(256)
def _partial_sums(steps: int) -> Callable[..., Array]:
    """From zero, sweep k adds gamma^k P^k r. All gammas share the products."""

    def history(model: Tables, policy: Policy, gamma: Array, zeros: V, _: None) -> Array:
        def add_term(state: tuple[V, Array, V], _: None) -> tuple[tuple[V, Array, V], V]:
            values, weight, term = state
            next_term = policy.average(model.storage.expect(term))
            return (values + weight * term, weight * gamma, next_term), values

        start = (zeros + 0 * gamma, jnp.ones_like(gamma), policy.average(model.rewards))
        return jax.lax.scan(add_term, start, length=steps + 1)[1]

    return history


def _in_place_sweep(
    model: Tables, policy: Policy, gamma: Array, form: ChainForm
) -> Callable[[V], V]:
    """v' = r + gamma (L v' + U v), row by row if P_pi is dense, and otherwise entry by entry."""
    rewards = policy.average(model.rewards)
    chain = form.build(model, jax.tree.map(lambda leaf: leaf[..., None], policy))
    entries = [part[0] for part in chain.entries()]
    if len(entries) == 1:

        def update(state: Array, values: V) -> V:
            expected = (entries[0][state] * values).sum()
            new = backup(rewards[state], gamma, expected)
            return jax.lax.dynamic_update_index_in_dim(values, new, state, 0)

        return functools.partial(jax.lax.fori_loop, 0, model.n_states, update)
    rows, columns, weights = entries
    lower = jnp.where(columns < rows, weights, 0)

    def add_entry(values: V, entry: tuple[Array, ...]) -> tuple[V, None]:
        row, column, weight = entry
        return values.at[row].add(gamma * weight * values[column]), None

    def sweep(values: V) -> V:
        from_old = jax.ops.segment_sum((weights - lower) * values[columns], rows, model.n_states)
        return jax.lax.scan(add_entry, backup(rewards, gamma, from_old), (rows, columns, lower))[0]

    return sweep


def discounted_return(rewards: Any, gamma: Any) -> Float[AnyArray, "*B_G T"]:
    """G_t = r_t + gamma G_(t+1) for every t of trajectories [*B, T], at every gamma."""
    rewards = arguments.numbers("rewards", rewards)
    if rewards.ndim == 0:
        raise InvalidInputError("rewards is one number; expected a trajectory [..., T]")
    return float64.call(_discounted_return, rewards, inputs.gammas(gamma))


def _discounted_return(rewards: Array, gamma: Array) -> Array:
    batch = rewards.shape[:-1]
    by_time = jnp.moveaxis(rewards, -1, 0).reshape(rewards.shape[-1], *batch, *(1,) * gamma.ndim)
    gamma = jnp.where((gamma >= 0) & (gamma <= 1), gamma, jnp.nan)
    _, returns = jax.lax.scan(
        lambda later, reward: twice(backup(reward, gamma, later)),
        jnp.zeros((*batch, *gamma.shape)),
        by_time.astype(jnp.float64),
        reverse=True,
    )
    return jnp.moveaxis(returns, 0, -1)
