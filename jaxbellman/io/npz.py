"""Models in .npz files: the library's own format, which docs/files.md defines, and others'."""

import json
from pathlib import Path
from typing import Any, BinaryIO, Unpack

import jax
import numpy as np
import scipy.sparse

from jaxbellman.errors import InvalidInputError
from jaxbellman.io.arrays import Archive, open_npz
from jaxbellman.io.listing import read_terminal
from jaxbellman.model import arguments
from jaxbellman.model.mdp import MDP
from jaxbellman.model.options import Options

VERSION = 1
_VERSION_KEY = "jaxbellman_version"
_NAMES = ("state_names", "action_names")
_LAYOUTS = ("sas", "ass", "ssa")
_USUAL_KEYS = {
    "transitions": ("p", "t", "q", "transitions", "transition", "transition_matrix"),
    "rewards": ("r", "rewards", "reward", "reward_matrix"),
    "terminal": ("terminal", "terminals", "terminal_states", "done", "dones", "terminated"),
    "available": ("available",),
    "initial": ("initial", "initial_distribution", "initial_state_distrib"),
    "state_names": ("state_names",),
    "action_names": ("action_names",),
}


def read(
    path: Path,
    *,
    transitions: str | None = None,
    rewards: str | None = None,
    layout: str | None = None,
    **options: Unpack[Options],
) -> MDP:
    with open_npz(path) as archive:
        if _VERSION_KEY not in archive.keys:
            return _read_foreign(archive, transitions, rewards, layout, options)
        if transitions or rewards or layout:
            raise InvalidInputError("this is jaxbellman's own format: it takes no keys or layout")
        return _read_own(archive, options)


def write(mdp: MDP, file: BinaryIO) -> None:
    probabilities, rewards, initial = map(np.asarray, jax.tree.leaves(mdp))
    settings = {name: getattr(mdp, name) for name in _NAMES}
    settings["normalize"] = bool(mdp.structure.tolerance == np.inf)
    arrays: dict[str, Any] = {
        _VERSION_KEY: VERSION,
        "settings": json.dumps(settings).encode(),  # NumPy's strings would pad and trim the names
        "terminal": mdp.terminal,
        "available": mdp.available,
        "initial": initial,
    }
    if probabilities.ndim == 3:
        arrays |= {"transitions": probabilities, "rewards": rewards}
    else:
        rows = mdp.transitions()
        pairs = rows.state * mdp.n_actions + rows.action
        counts = np.bincount(pairs, minlength=mdp.n_states * mdp.n_actions)
        by_pair = rewards.ndim == 2 and np.array_equal(rewards.take(pairs), rows.reward)
        arrays |= {
            "counts": counts.astype(np.int32).reshape(mdp.n_states, mdp.n_actions),
            "next_states": rows.next_state,
            "probabilities": rows.probability,
            "done": rows.done,
            "rewards": rewards if by_pair and not rows.done.any() else rows.reward,
        }
    np.savez(file, **arrays)


def _read_own(archive: Archive, given: Options) -> MDP:
    if (version := archive[_VERSION_KEY].tolist()) != VERSION:
        raise InvalidInputError(
            f"the file is in version {version} of the format, but this release reads up to version "
            f"{VERSION}. Upgrade jaxbellman."
        )
    try:
        settings = json.loads(archive["settings"].item())
        options: Any = {name: settings[name] and list(settings[name]) for name in _NAMES}
        options["normalize"] = settings["normalize"]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InvalidInputError(f"its settings are damaged ({error})") from None
    options |= {name: archive[name] for name in ("terminal", "available", "initial")} | given
    if "terminal" in given:  # the stored ones have no outcomes, so they stay terminal
        stored = archive["terminal"]
        added = read_terminal(given["terminal"], stored.size, options["state_names"])
        options["terminal"] = added | arguments.flags("terminal", stored, added.shape)
    rewards = archive["rewards"]
    if "transitions" in archive.keys:
        return MDP.from_dense(archive["transitions"], rewards, **options)

    probabilities = arguments.concrete("probabilities", archive["probabilities"])
    counts = arguments.indices("counts", archive["counts"], probabilities.size + 1)
    if counts.ndim != 2 or not counts.size:
        raise InvalidInputError(f"counts has shape {counts.shape}; expected [S, A]")
    n_states, n_actions = counts.shape
    next_states = arguments.indices("next_states", archive["next_states"], n_states)
    for name, column in (("probabilities", probabilities), ("next_states", next_states)):
        arguments.require_shape(name, column, (int(counts.sum()),))
    if rewards.ndim == 2 or not counts.any():
        starts = np.pad(counts.cumsum(dtype=np.int32), (1, 0))
        entries = probabilities.astype(np.float64, copy=False), next_states, starts
        matrix = scipy.sparse.csr_array(entries, (counts.size, n_states))
        return MDP.from_sparse(matrix, rewards if counts.any() else np.zeros(n_states), **options)
    pairs = np.repeat(np.arange(counts.size, dtype=np.int32), counts.ravel())
    return MDP.from_transitions(
        pairs // n_actions,
        pairs % n_actions,
        next_states,
        probabilities,
        rewards,
        done=archive["done"],
        n_states=n_states,
        n_actions=n_actions,
        **options,
    )


def _read_foreign(
    archive: Archive,
    transitions_key: str | None,
    rewards_key: str | None,
    layout: str | None,
    given: Options,
) -> MDP:
    def array(name: str, key: str | None = None) -> np.ndarray:
        return archive[key or archive.find(name, _USUAL_KEYS[name], name)]

    transitions, rewards = array("transitions", transitions_key), array("rewards", rewards_key)
    options: Any = dict(given)
    for name in Options.__annotations__.keys() - given.keys():
        if archive.matching(_USUAL_KEYS.get(name, ())):
            found = np.atleast_1d(array(name))
            options[name] = np.strings.decode(found) if found.dtype.kind == "S" else found
    if transitions.ndim == 2:  # a Markov chain
        rewards = rewards[:, None] if rewards.shape == transitions.shape else rewards
        transitions, layout = transitions[:, None], "sas"
    layout = _find_layout(transitions.shape) if layout is None else layout
    if layout not in _LAYOUTS:
        raise InvalidInputError(f"layout is {layout!r}; it must be one of {', '.join(_LAYOUTS)}")
    if layout == "ssa" and transitions.ndim == 3:
        transitions, layout = transitions.swapaxes(1, 2), "sas"
        rewards = rewards.swapaxes(1, 2) if rewards.ndim == 3 else rewards
    if "terminal" in given and transitions.ndim == 3:
        names = [str(name) for name in options.get("state_names", ())]
        options["terminal"] = read_terminal(given["terminal"], transitions.shape[2], names)
    return MDP.from_dense(transitions, rewards, layout=layout, **options)


def _find_layout(shape: tuple[int, ...]) -> str:
    fitting = [
        layout
        for layout in _LAYOUTS
        if len(shape) == 3 and shape[layout.index("s")] == shape[layout.rindex("s")]
    ]
    if not fitting:
        raise InvalidInputError(
            f"the transitions have shape {shape}; expected [S, A, S], [A, S, S] or [S, S, A]"
        )
    if len(fitting) > 1 and shape[0] > 1:
        raise InvalidInputError(
            f"the transitions have shape {shape}, which does not show which axis is the action. "
            "Give layout='sas' for P[s, a, s'], 'ass' for P[a, s, s'] or 'ssa' for P[s, s', a]."
        )
    return fitting[0]
