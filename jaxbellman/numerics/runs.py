"""Runs: rows of any length that lie end to end in one NumPy array."""

import functools

import numpy as np
import scipy.sparse

from jaxbellman.numerics.sparse_rows import positions_within

_PIECE = 16


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each run starts, and where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    starts[1:] = lengths
    return starts.cumsum(out=starts)


class Runs:
    def __init__(self, starts: np.ndarray) -> None:
        self.starts = starts
        # The run of each entry. A loop over each run, as in np.repeat, is slower for uneven ones.
        self.owners = np.bincount(starts[1:-1], minlength=starts[-1])[: starts[-1]].cumsum()

    def sums(self, terms: np.ndarray) -> np.ndarray:
        if self._pieces:
            pieces, by_run = self._pieces
            return by_run.sums(pieces.sums(terms))
        return scipy.sparse.coo_array((terms, (self.owners,)), (len(self.starts) - 1,)).toarray()

    @functools.cached_property
    def _pieces(self) -> "tuple[Runs, Runs] | None":
        """Long runs are added as a tree, to gather little rounding error."""
        lengths = np.diff(self.starts)
        if lengths.max() <= _PIECE:
            return None
        n_pieces = -(-lengths // _PIECE)
        firsts = self.starts[:-1].repeat(n_pieces) + _PIECE * positions_within(n_pieces)
        return Runs(np.append(firsts, self.starts[-1])), Runs(starts_of(n_pieces))


def sum_roundings(length: int) -> int:
    """The most that one term meets in `Runs.sums`."""
    return length if length <= _PIECE else _PIECE + sum_roundings(-(-length // _PIECE))
