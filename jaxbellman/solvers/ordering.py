"""An order in which to eliminate states that keeps the graph sparse, found once on the host."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg


class Round(NamedTuple):
    """States with no edge between them, eliminated together, and the edges they have by then."""

    pivots: np.ndarray
    incoming: Any  # sparse [pivot, source]
    outgoing: Any  # sparse [pivot, target]


class Fill(NamedTuple):
    """The size of an LU factorisation."""

    entries: float
    products: float


class Order(NamedTuple):
    rounds: list[Round]
    fill: Fill
    rank: np.ndarray  # of each state, in a sequence that has the same fill


# From the edges, the states left and their costs, to a mask of independent ones
Choose = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]

_FEW_PRODUCTS_PER_STATE = 50


def find_order(adjacency: Any, most_products: float, estimate: Callable[[], Fill]) -> Order | None:
    """Rounds that remove every state, or None if they would take more than `most_products`."""
    n_states = adjacency.shape[0]
    few = min(most_products, _FEW_PRODUCTS_PER_STATE * n_states)
    if order := _eliminate(adjacency, few, _cheapest_first(n_states)):
        return order
    if estimate().products > 3 * most_products:
        return None
    # Minimum degree halves the work on a grid, but takes a long strip apart one state at a time.
    rank = factorise(scipy.sparse.eye_array(n_states) - adjacency / (n_states + 1)).perm_c
    most_rounds = 200 + 10 * n_states**0.5
    if order := _eliminate(adjacency, most_products, _by_rank(rank), most_rounds):
        return order._replace(rank=rank)
    return _eliminate(adjacency, most_products, _cheapest_first(n_states))


def factorise(system: Any, is_ordered: bool = False) -> Any:
    """SuperLU at its best on a diagonally dominant system, which needs no pivoting."""
    return scipy.sparse.linalg.splu(
        system.tocsc(),
        permc_spec="NATURAL" if is_ordered else "MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        relax=1,
        panel_size=1,
        options={"SymmetricMode": True},
    )


def _eliminate(
    adjacency: Any, most_products: float, choose: Choose, most_rounds: float = np.inf
) -> Order | None:
    n_states = adjacency.shape[0]
    edges = _without_loops(adjacency)
    states = np.arange(n_states, dtype=np.int32)  # those left, which `edges` numbers from 0
    rounds, entries, products = [], n_states, 0
    while len(states):
        n_out, n_in = np.diff(edges.indptr), np.bincount(edges.indices, minlength=len(states))
        costs = n_in * n_out
        if (
            products + np.median(costs) * len(states) / 4 > most_products
            or len(rounds) > most_rounds
        ):
            return None
        reverse = edges.T.tocsr()
        neighbours = (edges + reverse).tocoo()
        chosen = choose(neighbours.row, neighbours.col, states, costs)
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
    rank = np.argsort(np.concatenate([step.pivots for step in rounds])).astype(np.int32)
    return Order(rounds, Fill(float(entries), float(products)), rank)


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
    entries = (
        min(3 * front**2 + 6 * n_states * np.log2(front + 1), 2 * n_states * front) + edges.nnz
    )
    return Fill(entries, min(10 * front**3 + 8 * n_states * front, n_states * front**2))


def _by_rank(rank: np.ndarray) -> Choose:
    """The states that come before all their neighbours: the same fill as taking them one by one."""
    return lambda rows, columns, states, _: _local_minima(rows, columns, rank[states])


def _cheapest_first(n_states: int) -> Choose:
    """As many of the states with the fewest paths through them as are independent."""
    tie_breaks = np.random.default_rng(0).permutation(n_states) / n_states

    def choose(
        rows: np.ndarray, columns: np.ndarray, states: np.ndarray, costs: np.ndarray
    ) -> np.ndarray:
        undecided = costs <= max(2 * costs.min(), costs.min() + 4, np.quantile(costs, 1 / 8))
        chosen = np.zeros(len(costs), bool)
        while undecided.any():
            contested = undecided[rows] & undecided[columns]
            rows, columns = rows[contested], columns[contested]
            winners = undecided & _local_minima(rows, columns, costs + tie_breaks[states])
            chosen |= winners
            undecided &= ~winners
            undecided[rows[winners[columns]]] = False
        return chosen

    return choose


def _local_minima(rows: np.ndarray, columns: np.ndarray, priority: np.ndarray) -> np.ndarray:
    least = np.ones(len(priority), bool)
    least[rows[priority[columns] < priority[rows]]] = False
    return least


def _without_loops(edges: Any) -> Any:
    edges = edges.tocoo()
    off = edges.row != edges.col
    return scipy.sparse.csr_array((edges.data[off], (edges.row[off], edges.col[off])), edges.shape)


def _renumber(rows: Any, states: np.ndarray, n_states: int) -> Any:
    return scipy.sparse.csr_array(
        (rows.data, states[rows.indices], rows.indptr), (rows.shape[0], n_states)
    )
