"""Policies from .npy, .npz and CSV files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxbellman import inputs
from jaxbellman.errors import InvalidInputError
from jaxbellman.io.arrays import map_npy, open_npz
from jaxbellman.io.delimited import read_sheet
from jaxbellman.io.paths import TABLE_SUFFIXES, AnyPath, naming, quote, suggest
from jaxbellman.io.sheet import Cells, Labels, Sheet, cells_of, number_labels, number_names
from jaxbellman.model import arguments
from jaxbellman.model.mdp import MDP
from jaxbellman.model.tables import is_stochastic, row_tolerance
from jaxbellman.numerics import memory

_MOST_BYTES_READ = 1 << 24  # a larger .npy file stays on disk
_OPTIONS = {".npy": (), ".npz": ("key",)} | dict.fromkeys(TABLE_SUFFIXES, ("decimal", "encoding"))


class Policies(NamedTuple):
    array: np.ndarray
    names: list[str] | None


def load_policies(path: AnyPath, mdp: MDP, **options: Any) -> np.ndarray:
    """Read probabilities [N, S, A] or actions [N, S] for a model; one policy has no axis N.

    A .npz file takes `key`, and a table `decimal` and `encoding`. A .npy file over 16 MiB comes
    back memory-mapped, and its numbers are checked only when they are evaluated.
    """
    return read_policies(path, mdp, **options).array


def read_policies(path: AnyPath, mdp: MDP, **options: Any) -> Policies:
    """The same, with the names that a table gives them."""
    inputs.model(mdp)
    options = {name: option for name, option in options.items() if option is not None}
    with naming(path) as path:
        suffix = path.suffix.lower()
        if suffix not in _OPTIONS:
            raise InvalidInputError(
                f"a policy's file name must end in one of {', '.join(_OPTIONS)}"
            )
        if unknown := options.keys() - _OPTIONS[suffix]:
            raise InvalidInputError(f"a {suffix} file of policies has no option {min(unknown)!r}")
        if suffix in TABLE_SUFFIXES:
            return _read_table(path, mdp, **options)
        array = map_npy(path) if suffix == ".npy" else _read_npz(path, **options)
        return Policies(_from_array(array, mdp), None)


def _read_npz(path: Path, key: str | None = None) -> np.ndarray:
    with open_npz(path) as archive:
        if key is None and len(archive.keys) == 1:
            return archive[archive.keys[0]]
        return archive[key or archive.find("policies", ("policy", "policies", "pi"), "key")]


def _from_array(array: np.ndarray, mdp: MDP) -> np.ndarray:
    if not array.size:
        raise InvalidInputError(f"there are no policies: the array has shape {array.shape}")
    if array.dtype.kind in "US":
        texts = array.astype(str)
        actions = _look_up(cells_of(texts.ravel().tolist()), mdp, "action")
        array = actions.reshape(array.shape)
        if array.shape[-1:] == (mdp.n_states,):
            array[..., mdp.terminal] = 0
        arguments.refuse_any(array < 0, "policy", texts, "the model has no such action")
        array = _unambiguous(array, mdp)
    elif array.dtype.kind in "iu" and _could_be_names(array, mdp.action_names):
        raise InvalidInputError(
            "the integers could be the actions' positions or their names, which are numbers too. "
            "Save names as strings, with astype(str), or positions with policies.one_hot."
        )
    _, batch = inputs.policies(mdp, array)
    array = array.astype(np.float32) if array.dtype == bool else array
    if not isinstance(array, np.memmap) or array.nbytes <= _MOST_BYTES_READ:
        array = np.array(array) if isinstance(array, np.memmap) else array
        inputs.check_policies(mdp, array)
    return array.reshape(-1, *array.shape[len(batch) :]) if len(batch) > 1 else array


def _could_be_names(array: np.ndarray, names: Sequence[str] | None) -> bool:
    if names is None or names == tuple(map(str, range(len(names)))):
        return False
    numbers = [int(name) for name in names if name.isdecimal() and len(name) < 10]
    return bool(numbers) and bool(np.isin(array, numbers).all())


def _unambiguous(actions: np.ndarray, mdp: MDP) -> np.ndarray:
    """Actions that look like one-hot rows become probabilities, which `evaluate` accepts."""
    return (
        np.eye(mdp.n_actions)[actions] if inputs.is_ambiguous(mdp.structure, actions) else actions
    )


def _read_table(
    path: Path, mdp: MDP, decimal: str | None = None, encoding: str | None = None
) -> Policies:
    known = ("policy", "state", "action", "probability")
    by_action = {name: k for k, name in enumerate(_names(mdp, "action")) if name not in known}
    sheet = read_sheet(
        path, ["state"], [*known, *by_action], ["probability", *by_action], decimal, encoding
    )
    state = _read_column(sheet, mdp, "state")
    many = "policy" in sheet.columns
    policy, count, names = sheet.labels("policy") if many else Labels(np.zeros_like(state), 1, None)
    slot = policy.astype(np.int64) * mdp.n_states + state
    live = ~mdp.terminal[state]
    _require_every_state(mdp, np.unique(slot[live]), count, names, many)
    shape = (count, mdp.n_states) if many else (mdp.n_states,)
    memory.require(8 * count * mdp.available.size, f"Reading {count:,} policies", "Split the file.")

    if "action" in sheet.columns:
        action = _read_column(sheet, mdp, "action", live)
        is_deterministic = "probability" not in sheet.columns
        weight = (
            np.ones(len(slot)) if is_deterministic else _read_weights(sheet, "probability", live)
        )
        unavailable = (weight > 0) & ~mdp.available[state, action]
        sheet.refuse_cells(unavailable, "action", "it is unavailable in that state")
        if is_deterministic:
            _refuse_repeats(sheet, slot, "To mix actions, add a 'probability' column.")
            actions = np.zeros(count * mdp.n_states, np.int32)
            actions[slot] = action
            return Policies(_unambiguous(actions.reshape(shape), mdp), names)
        cell = slot * mdp.n_actions + action
        weights = np.bincount(cell, weight, count * mdp.available.size).reshape(-1, mdp.n_actions)
    elif present := [name for name in by_action if name in sheet.columns]:
        _refuse_repeats(sheet, slot, "For several policies, add a 'policy' column.")
        weights = np.zeros((count * mdp.n_states, mdp.n_actions))
        for name in present:
            weights[slot, by_action[name]] = weight = _read_weights(sheet, name, live)
            unavailable = (weight > 0) & ~mdp.available[state, by_action[name]]
            sheet.refuse_cells(unavailable, name, "that action is unavailable in that state")
    else:
        raise InvalidInputError("the header needs a column 'action', or a column for each action")
    sums = weights.sum(axis=1)[slot]
    if (wrong := live & ~is_stochastic(sums, row_tolerance(np.float64))).any():
        row = wrong.argmax()
        place = mdp.structure.place(int(state[row]))
        sheet.refuse(row, f"the probabilities in {place} sum to {sums[row]:.10g}, not 1")
    return Policies(weights.reshape(*shape, mdp.n_actions), names)


def _names(mdp: MDP, kind: str) -> Sequence[str]:
    return getattr(mdp, f"{kind}_names") or list(map(str, range(getattr(mdp, f"n_{kind}s"))))


def _look_up(cells: Cells, mdp: MDP, kind: str) -> np.ndarray:
    """The model's index for each cell, or -1. Cells are positions only if none is a name."""
    names = _names(mdp, kind)
    by_name = {name: index for index, name in enumerate(names)}

    def find(labels: Labels, known: dict[str, int]) -> np.ndarray:
        given = labels.names or map(str, range(labels.size))
        return np.array([known.get(name, -1) for name in given], np.int32)[labels.indices]

    found = find(number_names(cells), by_name)
    if found.min() < 0:  # 1.0 may stand for 1
        found = np.where(found < 0, find(number_labels(cells), by_name), found)
    if found.max() < 0:
        found = find(number_labels(cells), {str(index): index for index in range(len(names))})
    return found


def _read_column(
    sheet: Sheet, mdp: MDP, kind: str, matters: np.ndarray | None = None
) -> np.ndarray:
    cells = sheet.columns[kind]
    matters = np.ones(len(cells), bool) if matters is None else matters
    indices = np.zeros(len(cells), np.int32)
    if matters.any():
        indices[matters] = _look_up(cells.filter(matters), mdp, kind)
    if (indices < 0).any():
        hint = suggest(cells[int(indices.argmin())].as_py(), _names(mdp, kind))
        sheet.refuse_cells(indices < 0, kind, f"the model has no such {kind}.{hint}")
    return indices


def _read_weights(sheet: Sheet, column: str, live: np.ndarray) -> np.ndarray:
    weights = np.where(live, sheet.numbers(column, empty=0), 0)
    sheet.refuse_cells(
        (weights < 0) | (weights == np.inf), column, "a probability must be from 0 to 1"
    )
    return weights


def _refuse_repeats(sheet: Sheet, slots: np.ndarray, advice: str) -> None:
    repeated = np.ones(len(slots), bool)
    repeated[np.unique(slots, return_index=True)[1]] = False
    sheet.refuse_cells(repeated, "state", f"it has a row already. {advice}")


def _require_every_state(
    mdp: MDP, slots: np.ndarray, count: int, names: list[str] | None, many: bool
) -> None:
    (needed,) = np.nonzero(~mdp.terminal)
    policy, state = np.divmod(slots, mdp.n_states)
    if (short := np.bincount(policy, minlength=count) < len(needed)).any():
        first = int(short.argmax())
        missing = int(np.setdiff1d(needed, state[policy == first])[0])
        whose = f"policy {quote(names[first]) if names else first}" if many else "the policy"
        raise InvalidInputError(f"{whose} has no row for {mdp.structure.place(missing)}")
