"""From the arrays that users hold to a structure, probabilities and rewards in one storage."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
import scipy.sparse

from jaxbellman.errors import InvalidInputError
from jaxbellman.model import arguments
from jaxbellman.model.dense import DenseStructure
from jaxbellman.model.sparse import SparseStructure
from jaxbellman.model.structure import Structure
from jaxbellman.model.tables import row_tolerance
from jaxbellman.numerics import memory
from jaxbellman.numerics.arrays import AnyArray, has_tracer, namespace

MOST_ENTRIES = 2**31 - 1  # of pairs, and of outcomes: indices have 32 bits
_BYTES_PER_PAIR = 100


class Options(TypedDict, total=False):
    """What every constructor of `MDP` takes."""

    terminal: Any  # state indices or a mask [S]
    available: Any  # a mask [S, A]
    initial: Any  # a distribution [S]; uniform by default
    normalize: bool  # rescale rows, whatever their sums
    state_names: Sequence[str] | None
    action_names: Sequence[str] | None


class Parts(NamedTuple):
    structure: Structure
    probabilities: AnyArray
    rewards: AnyArray  # [S, A], or like probabilities
    initial: AnyArray


class Outcomes(NamedTuple):
    """One entry for each outcome, in any order."""

    pairs: np.ndarray  # state * n_actions + action
    next_states: np.ndarray
    probabilities: AnyArray
    done: np.ndarray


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
    if not has_tracer(rewards):
        forbidden = np.isneginf(rewards)
        if rewards.ndim == 3:
            possible = True if has_tracer(transitions) else transitions != 0
            forbidden = (forbidden & possible).any(axis=2) | forbidden.all(axis=2)
            rewards = np.where(possible & (fields["available"] & ~forbidden)[..., None], rewards, 0)
        fields["available"] &= ~forbidden
    if has_tracer(transitions) or _is_dense(np.count_nonzero(transitions), n_states, n_actions):
        return Parts(DenseStructure(**fields), transitions, rewards, initial)
    states, actions, next_states = index = np.nonzero(transitions)
    done = np.zeros(len(states), bool)
    outcomes = Outcomes(states * n_actions + actions, next_states, transitions[index], done)
    return _assemble(outcomes, rewards[index] if rewards.ndim == 3 else rewards, fields, initial)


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
    # The rows of terminal states and unavailable pairs are ignored, whatever they point to.
    successors = np.where(fields["available"][..., None], successors, 0)
    outcomes = Outcomes(
        np.repeat(np.arange(n_states * n_actions, dtype=np.int32), width),
        arguments.indices("successors", successors, n_states).ravel(),
        probabilities.ravel(),
        _read_done(done, shape).ravel(),
    )
    return _assemble(outcomes, rewards.ravel() if rewards.ndim == 3 else rewards, fields, initial)


def from_sparse(transitions: Any, rewards: Any, options: Options) -> Parts:
    stacked = scipy.sparse.issparse(transitions)
    try:
        blocks: list[Any] = [
            scipy.sparse.coo_array(m) for m in ([transitions] if stacked else transitions)
        ]
        n_rows, n_states = blocks[0].shape
    except (TypeError, ValueError, IndexError):
        raise InvalidInputError(
            "transitions must be a SciPy sparse matrix (S*A, S) or a list of A matrices (S, S)"
        ) from None
    if stacked and (n_states == 0 or n_rows == 0 or n_rows % n_states):
        raise InvalidInputError(f"transitions has shape {blocks[0].shape}; expected (S*A, S)")
    n_actions = n_rows // n_states if stacked else len(blocks)
    for action, block in enumerate([] if stacked else blocks):
        arguments.require_shape(f"transitions[{action}]", block, (n_states, n_states))
    probabilities = arguments.numbers("transitions", np.concatenate([m.data for m in blocks]))
    fields, initial = read_options(n_states, n_actions, probabilities.dtype, options)
    outcomes = Outcomes(
        np.concatenate([m.row * len(blocks) + action for action, m in enumerate(blocks)]),
        np.concatenate([m.col for m in blocks]),
        probabilities,
        np.zeros(len(probabilities), bool),
    )
    return _assemble(outcomes, _read_rewards(rewards, n_states, n_actions), fields, initial)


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
    done = _read_done(done, states.shape)
    n_states = n_states or int(max(states.max(), next_states.max())) + 1
    n_actions = n_actions or int(actions.max()) + 1

    fields, initial = read_options(n_states, n_actions, probabilities.dtype, options)
    pairs = states * np.int32(n_actions) + actions
    listed = _mask(pairs, n_states * n_actions).reshape(n_states, n_actions)
    fields["available"] &= listed
    # A state without rows that only ending transitions enter is where episodes end.
    ends = _mask(next_states[done], n_states) & ~_mask(next_states[~done], n_states)
    fields["terminal"] |= ends & ~listed.any(axis=1)
    return _assemble(Outcomes(pairs, next_states, probabilities, done), rewards, fields, initial)


def _assemble(
    outcomes: Outcomes, rewards: AnyArray, fields: dict[str, Any], initial: AnyArray
) -> Parts:
    """Drop the outcomes that cannot happen, order the rest, and choose their storage."""
    n_states, n_actions = shape = fields["available"].shape
    if len(outcomes.pairs) > MOST_ENTRIES:
        raise InvalidInputError(f"a model may have at most {MOST_ENTRIES:,} transitions")
    traced = has_tracer(outcomes.probabilities)
    possible = np.ones(len(outcomes.pairs), bool) if traced else outcomes.probabilities != 0
    if not has_tracer(rewards):
        forbidden = np.isneginf(rewards)
        if rewards.ndim == 1 and not forbidden.any():
            forbidden = np.zeros(shape, bool)
        elif rewards.ndim == 1:
            counts = (
                possible | ~_mask(outcomes.pairs[possible], n_states * n_actions)[outcomes.pairs]
            )
            forbidden = _mask(outcomes.pairs[forbidden & counts], n_states * n_actions)
        fields["available"] &= ~forbidden.reshape(shape)

    if not fields["available"].all():
        possible &= fields["available"].ravel()[outcomes.pairs]
    if (outcomes.pairs[1:] >= outcomes.pairs[:-1]).all():  # as they nearly always come
        kept = slice(None) if possible.all() else np.flatnonzero(possible)
    else:
        (kept,) = np.nonzero(possible)
        kept = kept[np.argsort(outcomes.pairs[kept], kind="stable")]
    pairs, next_states, probabilities, done = (column[kept] for column in outcomes)
    rewards = rewards[kept] if rewards.ndim == 1 else rewards

    if not (has_tracer((probabilities, rewards)) or done.any()) and _is_dense(len(pairs), *shape):
        cells = pairs.astype(np.int64) * n_states + next_states
        if np.bincount(cells).max() == 1:  # repeated outcomes may differ in reward, so stay apart

            def scatter(per_outcome: np.ndarray) -> np.ndarray:
                flat = np.bincount(cells, per_outcome, n_states * n_actions * n_states)
                return flat.reshape(n_states, n_actions, n_states)

            rewards = scatter(rewards) if rewards.ndim == 1 else rewards
            return Parts(DenseStructure(**fields), scatter(probabilities), rewards, initial)
    structure = SparseStructure(
        **fields, pairs=pairs.astype(np.int32), next_states=next_states.astype(np.int32), done=done
    )
    return Parts(structure, probabilities, rewards, initial)


def _is_dense(n_outcomes: int | np.integer, n_states: int, n_actions: int) -> bool:
    """A dense product is 10x faster per entry, but short rows may allow a sparse factorisation."""
    return bool(n_outcomes > n_states * n_actions * max(n_states / 10, min(n_states / 2, 8)))


def _mask(members: np.ndarray, size: int) -> np.ndarray:
    mask = np.zeros(size, bool)
    mask[members] = True
    return mask


def _read_rewards(
    given: Any, n_states: int, n_actions: int, *per_outcome: tuple[int, ...]
) -> AnyArray:
    rewards = arguments.host_numbers("rewards", given)
    arguments.require_shape("rewards", rewards, (n_states,), (n_states, n_actions), *per_outcome)
    if rewards.ndim == 1:
        return namespace(rewards).broadcast_to(rewards[:, None], (n_states, n_actions))
    return rewards


def _read_done(given: Any, shape: tuple[int, ...]) -> np.ndarray:
    return np.zeros(shape, bool) if given is None else arguments.flags("done", given, shape)


def read_options(
    n_states: int, n_actions: int, dtype: Any, options: Options
) -> tuple[dict[str, Any], AnyArray]:
    """The fields that every `Structure` has, and the initial distribution."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    size = f"A model with {n_states:,} states and {n_actions:,} actions"
    advice = "States and actions must be numbered from 0 without gaps."
    if n_states * n_actions > MOST_ENTRIES:
        raise InvalidInputError(f"{size} has more than {MOST_ENTRIES:,} pairs. {advice}")
    memory.require(_BYTES_PER_PAIR * n_states * n_actions, size, advice)

    terminal = _read_terminal(options.get("terminal"), n_states)
    available = np.repeat(~terminal[:, None], n_actions, axis=1)
    if (given := options.get("available")) is not None:
        available &= arguments.flags("available", given, available.shape)
    given = options.get("initial")
    initial = arguments.host_numbers(
        "initial", np.full(n_states, 1 / n_states) if given is None else given
    )
    arguments.require_shape("initial", initial, (n_states,))
    tolerance = max(row_tolerance(dtype), row_tolerance(initial.dtype))
    fields = {
        "terminal": terminal,
        "available": available,
        "tolerance": np.inf if options.get("normalize") else tolerance,
        "state_names": _read_names("state_names", options.get("state_names"), n_states),
        "action_names": _read_names("action_names", options.get("action_names"), n_actions),
    }
    return fields, initial


def _read_terminal(given: Any, n_states: int) -> np.ndarray:
    if given is None:
        return np.zeros(n_states, bool)
    terminal = arguments.concrete("terminal", sorted(given) if isinstance(given, set) else given)
    if terminal.dtype == bool:
        return arguments.flags("terminal", terminal, (n_states,))
    if terminal.shape == (n_states,) and n_states > 1 and np.isin(terminal, (0, 1)).all():
        raise InvalidInputError(
            f"terminal holds {n_states} zeros and ones, which could be a mask or state indices. "
            "Give a mask as booleans, or list each terminal state once."
        )
    return _mask(arguments.indices("terminal", terminal, n_states), n_states)


def _read_names(name: str, given: Sequence[str] | None, size: int) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = tuple(map(str, given))
    if len(names) != size or len(set(names)) != size:
        raise InvalidInputError(
            f"{name} has {len(names)} names, {len(set(names))} of them distinct; expected {size}"
        )
    return names
