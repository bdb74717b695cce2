"""Choose a model's reader or writer by the file's suffix."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jaxbellman import inputs
from jaxbellman.errors import InvalidInputError
from jaxbellman.io import explicit, gymnasium_json, npz, transition_table
from jaxbellman.io.paths import TABLE_SUFFIXES, AnyPath, naming, replacing
from jaxbellman.model.building import Options
from jaxbellman.model.mdp import MDP, tables_of
from jaxbellman.numerics.arrays import has_tracer

_READERS: dict[str, Callable[..., MDP]] = dict.fromkeys(TABLE_SUFFIXES, transition_table.read) | {
    ".npz": npz.read,
    ".json": gymnasium_json.read,
    ".tra": explicit.read,
}
_WRITERS = {
    ".npz": npz.write,
    ".csv": functools.partial(transition_table.write, separator=","),
    ".tsv": functools.partial(transition_table.write, separator="\t"),
    ".json": gymnasium_json.write,
}
_ADVICE = {
    ".drn": "Storm's DRN format is not supported: export .tra and .lab files instead.",
    ".pexp": "PRISM's combined format is not supported: export .tra and .lab files instead.",
} | dict.fromkeys((".xlsx", ".xls", ".ods"), "Save the sheet as CSV.")


def load(path: AnyPath, **options: Any) -> MDP:
    """Read a model from a .csv, .tsv, .txt, .npz, .json or .tra file.

    Every format takes the options of `MDP`'s constructors, and each has some of its own:

    - tables: `decimal` and `encoding`
    - .json: `encoding`
    - .npz from elsewhere: the keys `transitions` and `rewards`, and `layout`
    - .tra: the paths `labels`, `state_rewards` and `transition_rewards`, the label `until` or
      `reach`, and `encoding`
    """
    options = {name: option for name, option in options.items() if option is not None}
    with naming(path) as path:
        suffix = path.suffix.lower()
        if suffix not in _READERS:
            raise InvalidInputError(
                f"a model's file name must end in one of {', '.join(_READERS)}. "
                f"{_ADVICE.get(suffix, '')}".strip()
            )
        known = [*inspect.getfullargspec(_READERS[suffix]).kwonlyargs, *Options.__annotations__]
        if unknown := options.keys() - known:
            raise InvalidInputError(
                f"a {suffix} file has no option {min(unknown)!r}; it has {', '.join(known)}"
            )
        return _READERS[suffix](path, **options)


def save(mdp: MDP, path: AnyPath) -> None:
    """Write a model as .npz, .csv, .tsv or .json. If that fails, an existing file stays whole."""
    inputs.model(mdp)
    if has_tracer(mdp):
        raise InvalidInputError(
            "a traced model cannot be saved: save it outside the transformation"
        )
    tables_of(mdp.operand)  # checks a model that was changed as a pytree
    with naming(path) as path:
        if (write := _WRITERS.get(path.suffix.lower())) is None:
            raise InvalidInputError(f"to save, the name must end in one of {', '.join(_WRITERS)}")
        with replacing(path) as file:
            write(mdp, file)
