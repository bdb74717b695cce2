"""Runs: rows of any length that lie end to end in one NumPy array."""

import functools

import numpy as np

from jaxbellman.numerics.sparse_rows import positions_within

_PIECE = 16


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each run starts, and where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    starts[1:] = lengths
    return starts.cumsum(out=starts)


class Runs:
    def __init__(self, starts: np.ndarray) -> None:
        self.starts, self.lengths = starts, np.diff(starts)
        self.longest = int(self.lengths.max())
        self.are_even = self.longest * len(self.lengths) == starts[-1]

    def sums(self, terms: np.ndarray) -> np.ndarray:
        if self.longest > _PIECE:  # as a tree, to gather little rounding error
            pieces, by_run = self._pieces
            return by_run.sums(pieces.sums(terms))
        if self.are_even:
            return np.einsum("rk->r", terms.reshape(len(self.lengths), self.longest))
        return np.bincount(self._owners, terms, len(self.lengths))

    def spread(self, per_run: np.ndarray) -> np.ndarray:
        return per_run.repeat(self.longest) if self.are_even else per_run.take(self._owners)

    @functools.cached_property
    def _owners(self) -> np.ndarray:
        """The run of each entry. A loop over each run, as in np.repeat, is slower."""
        size = self.starts[-1]
        return np.bincount(self.starts[1:-1], minlength=size)[:size].cumsum()

    @functools.cached_property
    def _pieces(self) -> "tuple[Runs, Runs]":
        n_pieces = -(-self.lengths // _PIECE)
        firsts = self.starts[:-1].repeat(n_pieces) + _PIECE * positions_within(n_pieces)
        return Runs(np.append(firsts, self.starts[-1])), Runs(starts_of(n_pieces))


def sum_roundings(length: int) -> int:
    """The most that one term meets in `Runs.sums`."""
    return length if length <= _PIECE else _PIECE + sum_roundings(-(-length // _PIECE))
