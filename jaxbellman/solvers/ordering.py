"""An order in which to eliminate states that keeps the graph sparse, found once on the host."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph


class Round(NamedTuple):
    """States with no edge between them, eliminated together, and the edges they have by then."""

    pivots: np.ndarray
    incoming: Any  # sparse [pivot, source]
    outgoing: Any  # sparse [pivot, target]


class Fill(NamedTuple):
    """The size of an LU factorisation."""

    entries: float
    products: float


def eliminate_in_rounds(adjacency: Any, most_products: float) -> tuple[list[Round], Fill] | None:
    """Rounds that remove every state, or None once they promise more than `most_products`."""
    n_states = adjacency.shape[0]
    edges = _without_loops(adjacency)
    states = np.arange(n_states, dtype=np.int32)  # those left, which `edges` numbers from 0
    tie_breaks = np.random.default_rng(0).permutation(n_states) / n_states
    rounds, entries, products = [], n_states, 0
    while len(states):
        reverse = edges.T.tocsr()
        n_out, n_in = (np.diff(m.indptr).astype(np.int64) for m in (edges, reverse))
        costs = n_in * n_out
        if products + np.median(costs) * len(states) / 4 > most_products:
            return None
        chosen = _cheap_independent_set(edges + reverse, costs, tie_breaks[states])
        entries += (n_in + n_out)[chosen].sum()
        products += costs[chosen].sum()
        if products > most_products:
            return None
        incoming, outgoing = reverse[chosen], edges[chosen]
        rounds.append(
            Round(states[chosen], *(_renumber(m, states, n_states) for m in (incoming, outgoing)))
        )
        edges = _without_loops((edges + incoming.T @ outgoing).tocsr()[~chosen][:, ~chosen])
        states = states[~chosen]
    return rounds, Fill(float(entries), float(products))


def estimate_fill(adjacency: Any) -> Fill:
    """A rough size for graphs too large to order, from the width of a breadth-first front."""
    edges = (adjacency + adjacency.T).tocsr()
    degrees = np.diff(edges.indptr)
    # A hub, such as a reset state, makes every front wide yet adds only one row and column.
    ordinary = degrees <= max(50, 10 * degrees.mean())
    if not ordinary.all():
        edges = edges[ordinary][:, ordinary]
    n_states = edges.shape[0]
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(edges, symmetric_mode=True)
    position = np.empty(n_states, np.int32)
    position[order] = np.arange(n_states)
    spans = np.abs(np.repeat(position, np.diff(edges.indptr)) - position[edges.indices])
    front = float(spans.max(initial=0) + (~ordinary).sum() + 1)
    # A dense block the size of the front, plus the smaller ones of a nested dissection.
    entries = min(front**2 + 6 * n_states * np.log2(front + 1), 2 * n_states * front) + edges.nnz
    return Fill(entries, min(front**3 + 12 * n_states * front, n_states * front**2))


def _cheap_independent_set(
    neighbours: Any, costs: np.ndarray, tie_breaks: np.ndarray
) -> np.ndarray:
    least = costs.min()
    open_ = costs <= max(2 * least, least + 4, np.quantile(costs, 1 / 8))
    priority = costs + tie_breaks
    rows = np.repeat(np.arange(len(costs)), np.diff(neighbours.indptr))
    columns = neighbours.indices
    chosen = np.zeros(len(costs), bool)
    while open_.any():
        contested = open_[rows] & open_[columns]
        rows, columns = rows[contested], columns[contested]
        winners = open_.copy()
        winners[rows[priority[columns] < priority[rows]]] = False
        chosen |= winners
        open_ &= ~winners
        open_[rows[winners[columns]]] = False
    return chosen


def _without_loops(edges: Any) -> Any:
    edges = edges.tocoo()
    off = edges.row != edges.col
    return scipy.sparse.csr_array((edges.data[off], (edges.row[off], edges.col[off])), edges.shape)


def _renumber(rows: Any, states: np.ndarray, n_states: int) -> Any:
    return scipy.sparse.csr_array(
        (rows.data, states[rows.indices], rows.indptr), (rows.shape[0], n_states)
    )
