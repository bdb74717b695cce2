"""Choose a reader by the file's suffix."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxbellman import inputs
from jaxbellman.errors import InvalidInputError
from jaxbellman.model.mdp import MDP

_COLUMNS = ("state", "action", "next_state", "probability", "reward")


def load(path: str | os.PathLike[str], **options: Any) -> MDP:
    """Read a model from a transition table with numbered states and actions."""
    from pyarrow import csv

    if Path(path).suffix != ".csv":
        raise InvalidInputError(f"{path}: the name must end in .csv")
    table = csv.read_csv(path)
    done = table["done"].to_numpy() if "done" in table.column_names else None
    return MDP.from_transitions(*(table[c].to_numpy() for c in _COLUMNS), done=done, **options)


def load_policies(path: str | os.PathLike[str], mdp: MDP) -> np.ndarray:
    """Read policies from a .npy file, memory-mapped."""
    return inputs.policies(mdp, np.load(path, mmap_mode="r"))[0]
