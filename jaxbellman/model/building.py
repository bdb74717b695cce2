"""From the arrays that users hold to a structure, probabilities and rewards in one storage."""

from typing import Any, NamedTuple

import numpy as np

from jaxbellman.errors import InvalidInputError
from jaxbellman.model import arguments, matrices
from jaxbellman.model.dense import DenseStructure
from jaxbellman.model.options import MOST_ENTRIES, Options, read_options
from jaxbellman.model.sparse import SparseStructure
from jaxbellman.model.structure import Structure
from jaxbellman.numerics import host
from jaxbellman.numerics.arrays import AnyArray, has_tracer, namespace, total
from jaxbellman.numerics.runs import starts_of


class Parts(NamedTuple):
    structure: Structure
    probabilities: AnyArray
    rewards: AnyArray  # [S, A], or like probabilities
    initial: AnyArray


class Outcomes(NamedTuple):
    """To be ordered by pair, which is state * n_actions + action."""

    starts: np.ndarray  # of each pair's outcomes, and their end
    next_states: np.ndarray  # int32, and not the caller's own array
    probabilities: AnyArray
    rewards: AnyArray  # one for each, or [S, A]
    done: np.ndarray | None = None

    def select(self, rows: np.ndarray, starts: np.ndarray) -> "Outcomes":
        def take(column: Any) -> Any:
            if column is None or column.ndim == 2:
                return column
            return column[rows] if has_tracer(column) else host.map_rows(column.ravel().take, rows)

        return Outcomes(starts, *map(take, self[1:]))


def from_dense(transitions: Any, rewards: Any, layout: str, options: Options) -> Parts:
    transitions = arguments.host_numbers("transitions", transitions)
    if layout not in ("sas", "ass"):
        raise InvalidInputError(f"layout is {layout!r}; it must be 'sas' or 'ass'")
    shape = transitions.shape
    if len(shape) != 3 or shape[layout.index("s")] != shape[2] or 0 in shape:
        raise InvalidInputError(
            f"transitions has shape {shape}; expected [S, A, S], or [A, S, S] with layout='ass'"
        )
    n_states, n_actions = shape[2], shape[layout.index("a")]
    rewards = _read_rewards(rewards, n_states, n_actions, shape)
    if layout == "ass":
        transitions = transitions.swapaxes(0, 1)
        rewards = rewards.swapaxes(0, 1) if rewards.ndim == 3 else rewards

    fields, initial = read_options(n_states, n_actions, transitions.dtype, options)
    if not has_tracer(rewards) and not host.map_rows(np.isfinite, rewards).all():
        forbidden = rewards == -np.inf
        if rewards.ndim == 3:
            possible = True if has_tracer(transitions) else transitions != 0
            forbidden = (forbidden & possible).any(axis=2) | forbidden.all(axis=2)
            rewards = np.where(possible & (fields["available"] & ~forbidden)[..., None], rewards, 0)
        fields["available"] &= ~forbidden
    if has_tracer(transitions) or _has_dense_entries(transitions):
        return Parts(DenseStructure(**fields), transitions, rewards, initial)
    pairs, next_states = np.divmod(np.flatnonzero(transitions != 0), n_states)
    index = *np.divmod(pairs, n_actions), next_states
    outcomes = Outcomes(
        starts_of(np.bincount(pairs, minlength=n_states * n_actions)),
        next_states.astype(np.int32),
        transitions[index],
        rewards[index] if rewards.ndim == 3 else rewards,
    )
    return _assemble(outcomes, fields, initial)


def from_successors(
    successors: Any, probabilities: Any, rewards: Any, done: Any, options: Options
) -> Parts:
    successors = arguments.concrete("successors", successors)
    shape = successors.shape
    if len(shape) != 3 or 0 in shape:
        raise InvalidInputError(f"successors has shape {shape}; expected [S, A, K]")
    n_states, n_actions, width = shape
    probabilities = arguments.host_numbers("probabilities", probabilities)
    arguments.require_shape("probabilities", probabilities, shape)
    rewards = _read_rewards(rewards, n_states, n_actions, shape)
    fields, initial = read_options(n_states, n_actions, probabilities.dtype, options)
    if not fields["available"].all():  # the other rows are ignored, whatever they point to
        successors = np.where(fields["available"][..., None], successors, 0)
    outcomes = Outcomes(
        np.arange(0, successors.size + 1, width),
        arguments.indices("successors", successors, n_states).ravel(),
        probabilities.ravel(),
        rewards.ravel() if rewards.ndim == 3 else rewards,
        None if done is None else arguments.flags("done", done, shape).ravel(),
    )
    return _assemble(outcomes, fields, initial)


def from_sparse(transitions: Any, rewards: Any, options: Options) -> Parts:
    blocks = matrices.read(transitions)
    matrix = matrices.by_pair(blocks)
    n_states, n_actions = matrix.shape[1], matrix.shape[0] // matrix.shape[1]
    probabilities = arguments.numbers("transitions", matrix.data)
    next_states = arguments.indices("transitions.indices", matrix.indices, n_states)
    fields, initial = read_options(n_states, n_actions, probabilities.dtype, options)
    if matrices.is_like(rewards, transitions):
        rewards = arguments.numbers("rewards", matrices.at_entries(rewards, blocks))
    else:
        rewards = _read_rewards(rewards, n_states, n_actions)
    outcomes = Outcomes(matrix.indptr.astype(np.int64), next_states, probabilities, rewards)
    return _assemble(outcomes, fields, initial)


def from_transitions(
    columns: dict[str, Any],
    done: Any,
    n_states: int | None,
    n_actions: int | None,
    options: Options,
) -> Parts:
    def limit(name: str, given: int | None) -> int:
        return MOST_ENTRIES if given is None else arguments.count(name, given)

    states = arguments.indices("state", columns["state"], limit("n_states", n_states))
    next_states = arguments.indices(
        "next_state", columns["next_state"], limit("n_states", n_states)
    )
    actions = arguments.indices("action", columns["action"], limit("n_actions", n_actions))
    probabilities = arguments.host_numbers("probability", columns["probability"])
    rewards = arguments.host_numbers("reward", columns["reward"])
    if states.ndim != 1 or len(states) == 0:
        raise InvalidInputError(f"state has shape {states.shape}; expected one entry for each row")
    others = {"action": actions, "next_state": next_states, "probability": probabilities}
    for name, column in (others | {"reward": rewards}).items():
        arguments.require_shape(name, column, states.shape)
    done = None if done is None else arguments.flags("done", done, states.shape)
    n_states = n_states or int(max(states.max(), next_states.max())) + 1
    n_actions = n_actions or int(actions.max()) + 1

    fields, initial = read_options(n_states, n_actions, probabilities.dtype, options)
    pairs = states * np.int32(n_actions) + actions
    counts = np.bincount(pairs, minlength=n_states * n_actions)
    listed = counts.reshape(n_states, n_actions) > 0
    fields["available"] &= listed
    if done is not None and (without_rows := total(listed, axis=1) == 0).any():
        # Such a state is where episodes end, if only ending transitions enter it.
        ends = host.occurs(next_states[done], n_states) & ~host.occurs(next_states[~done], n_states)
        fields["terminal"] |= ends & without_rows
    outcomes = Outcomes(starts_of(counts), next_states, probabilities, rewards, done)
    if (pairs[1:] < pairs[:-1]).any():
        outcomes = outcomes.select(_stable_order(pairs), outcomes.starts)
    return _assemble(outcomes, fields, initial)


def _assemble(outcomes: Outcomes, fields: dict[str, Any], initial: AnyArray) -> Parts:
    """Drop the outcomes that cannot happen, and choose the storage of the rest."""
    starts, next_states, probabilities, rewards, _ = outcomes
    available = fields["available"]
    n_states, n_actions = available.shape
    if len(next_states) > MOST_ENTRIES:
        raise InvalidInputError(f"a model may have at most {MOST_ENTRIES:,} transitions")

    def in_pair(flags: np.ndarray) -> np.ndarray:
        return np.diff(starts_of(flags)[outcomes.starts]).reshape(available.shape) > 0

    possible = np.ones(len(next_states), bool) if has_tracer(probabilities) else probabilities != 0
    if not has_tracer(rewards) and (forbidden := rewards == -np.inf).any():
        if rewards.ndim == 1:
            forbidden = in_pair(forbidden & possible) | in_pair(forbidden) & ~in_pair(possible)
        available &= ~forbidden
    if not available.all():
        possible &= available.repeat(np.diff(starts))
    if not possible.all():
        kept = np.flatnonzero(possible)
        outcomes = outcomes.select(kept, host.map_rows(kept.searchsorted, starts))

    starts, next_states, probabilities, rewards, done = outcomes
    done = np.zeros(len(next_states), bool) if done is None else done
    structure = SparseStructure(**fields, starts=starts, next_states=next_states, done=done)
    if _is_dense(len(done), n_states, n_actions) and not (has_tracer(outcomes) or done.any()):
        cells = structure.pairs * np.int64(n_states) + next_states
        if np.bincount(cells).max() == 1:  # repeated outcomes may differ in reward, so stay apart

            def scatter(per_outcome: np.ndarray) -> np.ndarray:
                flat = np.bincount(cells, per_outcome, available.size * n_states)
                return flat.reshape(n_states, n_actions, n_states)

            rewards = scatter(rewards) if rewards.ndim == 1 else rewards
            return Parts(DenseStructure(**fields), scatter(probabilities), rewards, initial)
    return Parts(structure, probabilities, rewards, initial)


def _stable_order(pairs: np.ndarray) -> np.ndarray:
    """As a stable argsort, but 10x faster: each is packed into one number with its position."""
    keys = host.map_rows(lambda pair, at: pair * np.int64(2**32) + at, pairs, np.arange(len(pairs)))
    keys.sort()
    keys &= 2**32 - 1
    return keys


def _has_dense_entries(transitions: np.ndarray) -> bool:
    parts = (transitions[: len(transitions) // 8], transitions)  # the first is often enough to tell
    return any(_is_dense(np.count_nonzero(part), *transitions.shape[:2]) for part in parts)


def _is_dense(n_outcomes: int | np.integer, n_states: int, n_actions: int) -> bool:
    """A dense product is 10x faster per entry, but short rows may allow a sparse factorisation."""
    return bool(n_outcomes > n_states * n_actions * max(n_states / 10, min(n_states / 2, 8)))


def _read_rewards(
    given: Any, n_states: int, n_actions: int, *per_outcome: tuple[int, ...]
) -> AnyArray:
    rewards = arguments.host_numbers("rewards", given)
    arguments.require_shape("rewards", rewards, (n_states,), (n_states, n_actions), *per_outcome)
    if rewards.ndim == 1:
        return namespace(rewards).broadcast_to(rewards[:, None], (n_states, n_actions))
    return rewards
