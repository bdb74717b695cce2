"""The public model type."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxbellman.errors import InvalidInputError
from jaxbellman.model import arguments, building, checks, function
from jaxbellman.model.building import Options, Parts
from jaxbellman.model.structure import Structure
from jaxbellman.model.tables import Tables, tabulate
from jaxbellman.numerics import float64
from jaxbellman.numerics.arrays import AnyArray, has_tracer, pytree, static


class Transitions(NamedTuple):
    """A model's outcomes, as the columns that `MDP.from_transitions` takes."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    done: np.ndarray


@pytree
class MDP:
    """A finite Markov decision process: an immutable pytree. Build one with a `from_` method.

    Each of them also takes `terminal` (state indices or a mask), `available` (a mask [S, A]),
    `initial` (a distribution [S]), `normalize`, `state_names` and `action_names`.
    """

    _probabilities: AnyArray
    _rewards: AnyArray
    _initial: AnyArray
    structure: Structure = static()

    @staticmethod
    def from_dense(
        transitions: Any, rewards: Any, *, layout: str = "sas", **options: Unpack[Options]
    ) -> MDP:
        """From P[s, a, s'], or P[a, s, s'] with `layout="ass"`.

        `rewards` is [S], [S, A] or shaped like `transitions`.
        """
        return _finish(building.from_dense(transitions, rewards, layout, options))

    @staticmethod
    def from_successors(
        successors: Any,
        probabilities: Any,
        rewards: Any,
        *,
        done: Any = None,
        **options: Unpack[Options],
    ) -> MDP:
        """From K outcomes for each pair, as arrays [S, A, K]. `rewards` may be [S] or [S, A] too.

        `done` marks the outcomes that pay their reward and end the episode.
        """
        return _finish(building.from_successors(successors, probabilities, rewards, done, options))

    @staticmethod
    def from_sparse(transitions: Any, rewards: Any, **options: Unpack[Options]) -> MDP:
        """From a SciPy matrix whose row s * A + a is P[s, a], or a list of A matrices (S, S)."""
        return _finish(building.from_sparse(transitions, rewards, options))

    @staticmethod
    def from_transitions(
        state: Any,
        action: Any,
        next_state: Any,
        probability: Any,
        reward: Any,
        *,
        done: Any = None,
        n_states: int | None = None,
        n_actions: int | None = None,
        **options: Unpack[Options],
    ) -> MDP:
        """From the rows of p(s', r | s, a). Repeated rows add; a pair with none is unavailable."""
        columns = {
            "state": state,
            "action": action,
            "next_state": next_state,
            "probability": probability,
            "reward": reward,
        }
        return _finish(building.from_transitions(columns, done, n_states, n_actions, options))

    @staticmethod
    def from_function(
        step: function.Step,
        n_states: int,
        n_actions: int,
        n_outcomes: int,
        **options: Unpack[Options],
    ) -> MDP:
        """From `step(s, a, k) -> (next_state, probability, reward, done)`, written in JAX.

        With over 20 million outcomes, they are computed when needed rather than stored.
        """
        sizes = {"n_states": n_states, "n_actions": n_actions, "n_outcomes": n_outcomes}
        dynamics = function.Dynamics(step, *(arguments.count(*size) for size in sizes.items()))
        return _finish(function.from_function(dynamics, options))

    @property
    def n_states(self) -> int:
        return self.structure.n_states

    @property
    def n_actions(self) -> int:
        return self.structure.n_actions

    @property
    def state_names(self) -> tuple[str, ...] | None:
        return self.structure.state_names

    @property
    def action_names(self) -> tuple[str, ...] | None:
        return self.structure.action_names

    @property
    def terminal(self) -> Bool[np.ndarray, "S"]:
        return self.structure.terminal.copy()

    @property
    def available(self) -> Bool[np.ndarray, "S A"]:
        """The actions that a policy may take. At a terminal state that is any of them."""
        return self.structure.available | self.structure.terminal[:, None]

    @property
    def initial(self) -> Float[AnyArray, "S"]:
        return float64.for_caller(self._initial)

    def transitions(self) -> Transitions:
        """Every outcome that can happen, ordered by state and action."""
        probabilities, rewards = np.asarray(self._probabilities), np.asarray(self._rewards)
        outcomes = np.flatnonzero(probabilities)
        state, action, next_state, done = self.structure.locate(outcomes)
        reward = rewards[state, action] if rewards.ndim == 2 else rewards.flat[outcomes]
        return Transitions(state, action, next_state, probabilities.flat[outcomes], reward, done)

    @functools.cached_property
    def operand(self) -> MDP | Tables:
        """What to pass to compiled code, which then calls `tables_of`."""
        leaves = jax.tree.leaves(self)
        if has_tracer(leaves):
            return dataclasses.replace(self)
        # Reached by a model that was mapped over as a pytree, so it is checked afresh.
        return _finish(Parts(self.structure, *map(np.asarray, leaves))).operand

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling a float64 JAX array truncates it when x64 is off.
        return _restore, (self.structure, *map(np.asarray, jax.tree.leaves(self)))

    def __repr__(self) -> str:
        return f"MDP(n_states={self.n_states}, n_actions={self.n_actions})"


def tables_of(operand: MDP | Tables) -> Tables:
    if isinstance(operand, Tables):
        return operand
    structure, leaves = operand.structure, jax.tree.leaves(operand)
    if isinstance(structure, function.FunctionStructure):
        return structure.tabulate(*leaves)
    return tabulate(structure, *leaves)


def stack(models: Sequence[MDP]) -> MDP:
    """Models that share a structure, as one pytree to `jax.vmap` over, still in float64."""
    if not models:
        raise InvalidInputError("there are no models to stack")
    for index, model in enumerate(models):
        if (
            model.structure != models[0].structure
            or model._rewards.shape != models[0]._rewards.shape
        ):
            raise InvalidInputError(
                f"model {index} differs in structure from model 0: the same outcomes must be "
                "possible, with the same terminal states, available actions and reward shape"
            )
    return float64.to_device(jax.tree.map(lambda *leaves: np.stack(leaves), *models))


def _restore(structure: Structure, *leaves: np.ndarray) -> MDP:
    probabilities, rewards, initial = float64.to_device(leaves)
    return MDP(probabilities, rewards, initial, structure)


def _finish(parts: Parts) -> MDP:
    """Check whatever is concrete. If all of it is, normalise it and keep its tables."""
    structure, *leaves = parts
    if leaves[2].shape != (structure.n_states,):
        raise InvalidInputError("this is a stack of models: evaluate it under jax.vmap")
    leaves = [leaf if has_tracer(leaf) else np.asarray(leaf, np.float64) for leaf in leaves]
    checks.check_every_state_acts(structure)
    if isinstance(structure, function.FunctionStructure):
        checks.check_initial(structure, leaves[2])
        mdp = _restore(structure, *leaves[:2], leaves[2] / leaves[2].sum())
        vars(mdp)["operand"] = float64.to_device(tables_of(mdp))
        return mdp
    for check, leaf in zip(
        (checks.check_probabilities, checks.check_rewards, checks.check_initial),
        leaves,
        strict=True,
    ):
        if not has_tracer(leaf):
            check(structure, leaf)
    if has_tracer(leaves):
        # Copies, because a device may share memory with an array that the caller still holds.
        return _restore(structure, *(leaf if has_tracer(leaf) else leaf.copy() for leaf in leaves))
    tables = float64.to_device(tabulate(structure, *leaves))
    rewards = tables.rewards if leaves[1].ndim == 2 else float64.to_device(leaves[1].copy())
    mdp = MDP(tables.storage.probabilities, rewards, tables.initial, structure)
    vars(mdp)["operand"] = tables
    return mdp
