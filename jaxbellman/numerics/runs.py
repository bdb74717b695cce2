"""Runs: rows of any length that lie end to end in one NumPy array."""

import functools

import numpy as np

from jaxbellman.numerics.arrays import total

LONGEST_UNEVEN = 16  # up to here, `total` adds in order too


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each run starts, and where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    starts[1:] = lengths
    return starts.cumsum(out=starts)


class Runs:
    """Short ones. Their sums are those of `total` over padded rows, to the last bit."""

    def __init__(self, starts: np.ndarray, width: int) -> None:
        self.starts, self.width = starts, width
        self.are_even = starts[-1] == width * (len(starts) - 1)

    def sums(self, terms: np.ndarray) -> np.ndarray:
        if self.are_even:
            return total(terms.reshape(-1, self.width), axis=1)
        return np.bincount(self._owners, terms, len(self.starts) - 1)

    def spread(self, per_run: np.ndarray) -> np.ndarray:
        return per_run.repeat(self.width) if self.are_even else per_run.take(self._owners)

    @functools.cached_property
    def _owners(self) -> np.ndarray:
        """The run of each entry. A loop over each run, as in np.repeat, is slower."""
        size = self.starts[-1]
        return np.bincount(self.starts[1:-1], minlength=size)[:size].cumsum()
