"""The report's plots, as SVG. They hold numbers only, and none of the user's text."""

import io
from typing import Any

import numpy as np

from jaxbellman.extras import import_extra
from jaxbellman.sweep.spread import Spread, quantiles
from jaxbellman.sweep.wording import name_gammas

_BLUE, _ORANGE = "#2f6db5", "#d1620a"
_MOST_TICKS, _MOST_MARKERS = 4, 64


def figure_type() -> Any:
    return import_extra("matplotlib.figure", "plot").Figure


def draw(gammas: list[float], spread: Spread) -> bytes:
    """Returns by gamma, their histogram at the highest gamma, and error bounds by gamma."""
    figure = figure_type()((11.5, 3.4))
    figure.subplots_adjust(left=0.065, right=0.98, bottom=0.15, top=0.9, wspace=0.27)
    left, middle, right = figure.subplots(1, 3)
    order = np.argsort(gammas)
    names = np.array(name_gammas(gammas))[order]
    returns, bounds = spread.sample[:, order]
    _returns(left, returns, spread.summary.best_return[order, 0], spread.worst[order])
    _histogram(middle, returns[-1], names[-1])
    _bounds(right, bounds, spread.summary.largest_bound[order])
    # Gammas are set at equal steps: no one scale suits 0, 0.999 and 1.
    ticks = np.linspace(0, len(names) - 1, min(len(names), _MOST_TICKS)).round().astype(int)
    for axes in (left, right):
        axes.set_xticks(ticks, names[ticks])
        axes.set_xlabel("gamma")
        for line in axes.lines:
            line.set_markevery(1 + len(names) // _MOST_MARKERS)
        axes.legend(frameon=False, fontsize=9)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _returns(axes: Any, sample: np.ndarray, best: np.ndarray, worst: np.ndarray) -> None:
    curves = _finite(np.vstack([quantiles(sample, [0.05, 0.5, 0.95]), best, worst]))
    low, median, high, best, worst = curves
    steps = np.arange(len(best))
    axes.fill_between(steps, low, high, color=_BLUE, alpha=0.2, linewidth=0, label="5% to 95%")
    axes.plot(best, ".-", color=_ORANGE, label="best")
    axes.plot(median, ".-", color=_BLUE, label="median")
    axes.plot(worst, ".:", color="grey", label="worst")
    shown = curves[~np.isnan(curves)]
    if shown.size and shown.min() > 0 and shown.max() > 100 * shown.min():
        axes.set_yscale("log")
    axes.set_title("Expected return", loc="left")


def _histogram(axes: Any, returns: np.ndarray, gamma: str) -> None:
    returns = returns[np.isfinite(returns)]
    if returns.size:
        # Returns that differ only by rounding share a bar.
        margin = 1e-6 * np.abs(returns).max() or 1.0
        edges = np.linspace(returns.min() - margin, returns.max() + margin, 42)
        percentages = 100 * np.histogram(returns, edges)[0] / returns.size
        axes.stairs(percentages, edges, fill=True, color=_BLUE)
        axes.locator_params("x", nbins=5)
    axes.set(xlabel="expected return", ylabel="% of policies")
    axes.set_title(f"Returns at gamma {gamma}", loc="left")


def _bounds(axes: Any, sample: np.ndarray, largest: np.ndarray) -> None:
    median, largest = curves = _finite(np.vstack([quantiles(sample, [0.5]), largest]))
    axes.plot(largest, ".-", color=_ORANGE, label="largest")
    axes.plot(median, ".-", color=_BLUE, label="median")
    if (curves > 0).any():
        axes.set_yscale("log", nonpositive="mask")
    axes.set_title("Error bound", loc="left")


def _finite(array: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(array), array, np.nan)
