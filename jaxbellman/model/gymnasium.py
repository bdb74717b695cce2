"""Models from Gymnasium's tabular environments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbellman.errors import InvalidInputError
from jaxbellman.extras import import_extra
from jaxbellman.model.mdp import MDP

# The wrappers, by their class or a base class, under which a policy has other values.
_CHANGING = {
    "ActionWrapper",
    "RewardWrapper",
    "NormalizeReward",
    "MaxAndSkipObservation",
    "RepeatAction",
}


def from_gymnasium(env_or_id: Any, **kwargs: Any) -> MDP:
    """The model of an environment that lists its transitions in `P`, such as FrozenLake or Taxi.

    `kwargs` go to `gymnasium.make`. The time limit is not part of the model: see `evaluate`'s
    `horizon`. A wrapper that changes actions or rewards is refused.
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
    env = _unwrap(env)
    if not hasattr(env, "P"):
        raise InvalidInputError(f"{type(env).__name__} has no transition table P")
    if getattr(env, "fickle_passenger", False):
        raise InvalidInputError(
            "Taxi with fickle_passenger=True changes destination in step(), which its table P "
            "leaves out, so P is not that environment"
        )
    return _from_table(env.P, getattr(env, "initial_state_distrib", None))


def _unwrap(env: Any) -> Any:
    while env is not getattr(env, "unwrapped", env) and hasattr(env, "env"):
        if _CHANGING & {kind.__name__ for kind in type(env).__mro__}:
            raise InvalidInputError(
                f"the wrapper {type(env).__name__} changes actions or rewards, which the table P "
                "does not show. For the model without it, pass env.unwrapped."
            )
        env = env.env
    return getattr(env, "unwrapped", env)


def _from_table(table: Any, initial: Any) -> MDP:
    """From `table[state][action]`, a list of (probability, next state, reward, terminated)."""
    try:
        rows = [
            (state, action, next_state, probability, reward, terminated)
            for state, actions in _items(table)
            for action, outcomes in _items(actions)
            for probability, next_state, reward, terminated in outcomes
        ]
        state, _, next_state, _, reward, done = columns = np.array(rows, float).T
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInputError(
            "each P[state][action] must be a list of (probability, next state, reward, "
            f"terminated): {error}"
        ) from None
    # Gymnasium writes a terminal state as one whose every outcome stays, ends and pays nothing.
    inert = (done == 1) & (next_state == state) & (reward == 0)
    terminal = np.isin(np.arange(len(table)), np.setdiff1d(state, state[~inert]))
    return MDP.from_transitions(
        *columns[:5], done=done, n_states=len(table), terminal=terminal, initial=initial
    )


def _items(table: Mapping[Any, Any] | Sequence[Any]) -> Any:
    return table.items() if isinstance(table, Mapping) else enumerate(table)
