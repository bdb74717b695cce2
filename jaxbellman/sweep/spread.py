"""A second pass over the results, for ties with the best and the distribution of returns."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxbellman.sweep.results import Results
from jaxbellman.sweep.summary import COLUMNS, Summary, columns_of

_SAMPLE_PAIRS = 1 << 22
_TIES_NAMED = 8


class Spread:
    """Of the converged pairs of one variant. Everything is exact but for `sample`."""

    def __init__(self, summary: Summary, n_policies: int) -> None:
        n_gammas = len(summary.best)
        self.summary = summary
        self.share = min(1.0, max(1000, _SAMPLE_PAIRS // n_gammas) / n_policies)
        self.n_tied, self.n_failed = np.zeros((2, n_gammas), np.int64)
        self.tied: list[list[int]] = [[] for _ in range(n_gammas)]  # the first few
        self.worst = np.full(n_gammas, np.nan)
        self._samples: list[np.ndarray] = []
        self._random = np.random.default_rng(0)

    def add(self, first: int, columns: dict[str, np.ndarray]) -> None:
        failed = columns["status"] != 0
        returns, bounds = (np.where(failed, np.nan, columns[name]) for name in COLUMNS[:2])
        self.n_failed += failed.sum(axis=0)
        self.worst = np.fmin(self.worst, np.fmin.reduce(returns))
        tied = self.summary.ties(returns.T, bounds.T)
        tied &= first + np.arange(len(returns)) != self.summary.best[:, :1]
        self.n_tied += tied.sum(axis=1)
        for named, mask in zip(self.tied, tied, strict=True):
            if room := _TIES_NAMED - len(named):
                named += (first + np.flatnonzero(mask)[:room]).tolist()
        kept = self._random.random(len(returns)) < self.share
        self._samples.append(np.stack([returns[kept].T, bounds[kept].T]))

    @property
    def sample(self) -> np.ndarray:
        """Returns and bounds [2, gammas, policies] of a random `share` of the policies."""
        self._samples = [np.concatenate(self._samples, axis=2)]
        return self._samples[0]


def quantiles(sample: np.ndarray, levels: list[float]) -> np.ndarray:
    """[levels, gammas], without the NaNs. Each is a stored number, so infinities do no harm."""
    if not sample.size:
        return np.full((len(levels), len(sample)), np.nan)
    ordered, counts = np.sort(sample, axis=1), (~np.isnan(sample)).sum(axis=1)
    places = np.ceil(np.outer(levels, counts)).astype(int) - 1
    return ordered[np.arange(len(sample)), np.maximum(places, 0)]


def spreads(results: Results) -> Iterator[tuple[int, Spread]]:
    """For each variant that has results, one at a time."""
    summaries = results.summaries
    for index, group in itertools.groupby(results.chunks(COLUMNS), lambda item: item[0].variant):
        spread = Spread(summaries[index], results.manifest.variants[index].n_policies)
        for chunk, table, _ in group:
            spread.add(chunk.first, columns_of(chunk, table))
        yield index, spread
