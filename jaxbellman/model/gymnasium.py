"""Models from Gymnasium's tabular environments."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from jaxbellman.errors import InvalidInputError
from jaxbellman.extras import import_extra
from jaxbellman.model.building import Options
from jaxbellman.model.mdp import MDP


def from_gymnasium(env_or_id: Any, **kwargs: Any) -> MDP:
    """The model of an environment that lists its transitions in `P`, such as FrozenLake or Taxi.

    `kwargs` go to `gymnasium.make`. Wrappers, the time limit among them, are not part of the model.
    """
    if isinstance(env_or_id, str):
        gymnasium = import_extra("gymnasium", "gym")
        try:
            env = gymnasium.make(env_or_id, **kwargs)
        except (gymnasium.error.Error, TypeError, KeyError) as error:
            raise InvalidInputError(f"Gymnasium cannot make {env_or_id!r}: {error}") from None
    elif kwargs:
        raise InvalidInputError(f"{min(kwargs)}= applies to an id, not to an existing environment")
    else:
        env = env_or_id
    env = getattr(env, "unwrapped", env)
    if not hasattr(env, "P"):
        raise InvalidInputError(f"{type(env).__name__} has no transition table P")
    if getattr(env, "fickle_passenger", False):
        raise InvalidInputError(
            "Taxi with fickle_passenger=True changes destination in step(), which its table P "
            "leaves out, so P is not that environment"
        )
    return from_table(env.P, initial=getattr(env, "initial_state_distrib", None))


def from_table(table: Any, **options: Unpack[Options]) -> MDP:
    """From `table[state][action]`, a list of (probability, next state, reward, terminated)."""
    try:
        rows = [
            (state, action, next_state, probability, reward, terminated)
            for state, actions in _items(table)
            for action, outcomes in _items(actions)
            for probability, next_state, reward, terminated in outcomes
        ]
        state, action, next_state, probability, reward, done = np.array(rows, float).T
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInputError(
            "each P[state][action] must be a list of (probability, next state, reward, "
            f"terminated): {error}"
        ) from None
    if options.get("terminal") is None:
        # Gymnasium writes a terminal state as one whose every outcome stays, ends and pays nothing.
        inert = (done == 1) & (next_state == state) & (reward == 0)
        options["terminal"] = np.isin(np.arange(len(table)), np.setdiff1d(state, state[~inert]))
    return MDP.from_transitions(
        state, action, next_state, probability, reward, done=done, n_states=len(table), **options
    )


def _items(table: Mapping[Any, Any] | Sequence[Any]) -> Any:
    return table.items() if isinstance(table, Mapping) else enumerate(table)
