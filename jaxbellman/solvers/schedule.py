"""Elimination rounds as fixed-size packets of arithmetic, for one `lax.scan` to run.

Every step has one form: x[target] += (sum over k of W[left_k] * x[right_k]) / (1 - W[loop]), where
W is the table of edge weights. In the factorisation x is W itself, and in the substitution it is
the solution. No step of a packet needs the result of another.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Int

from jaxbellman.numerics.arrays import AnyArray, pytree
from jaxbellman.numerics.sparse_rows import positions_within
from jaxbellman.solvers.ordering import Round

Packets = Int[AnyArray, "packets 2+2*depth width"]  # rows: target, loop, then left, right by term


@pytree
class Schedule:
    factor: Packets
    substitute: Packets
    edges: Int[AnyArray, "slots"]  # the graph's edge that each slot of W starts as, or -1 for zero


class PacketCosts(NamedTuple):
    """Times in units of one term, from which the shape of the packets is chosen."""

    step: float  # to read and write a target
    packet: float  # to start a packet, divided by the lanes that share it


class _Terms(NamedTuple):
    level: np.ndarray  # terms of a level need only the results of earlier levels
    target: np.ndarray
    left: np.ndarray
    right: np.ndarray
    loop: np.ndarray  # the same for all terms of a target and level


def make_schedule(
    rounds: Sequence[Round], sources: np.ndarray, targets: np.ndarray, costs: PacketCosts
) -> Schedule:
    pivots = np.concatenate([step.pivots for step in rounds])
    n_states = len(pivots)
    level = np.empty(n_states, np.int32)
    level[pivots] = np.repeat(np.arange(len(rounds)), [len(step.pivots) for step in rounds])
    n_in = np.concatenate([np.diff(step.incoming.indptr) for step in rounds])
    n_out = np.concatenate([np.diff(step.outgoing.indptr) for step in rounds])
    # The lower factor has the edges (source, pivot), and the upper one (pivot, target).
    in_source = np.concatenate([step.incoming.indices for step in rounds])
    out_target = np.concatenate([step.outgoing.indices for step in rounds])
    in_pivot, out_pivot = np.repeat(pivots, n_in), np.repeat(pivots, n_out)

    states = np.arange(n_states, dtype=np.int32)
    # Slots are in the order in which the substitution reads them, so it streams through memory.
    rows = np.concatenate([states, in_source, out_pivot])
    columns = np.concatenate([states, in_pivot, out_target])
    read_at = np.concatenate([level, level[in_source], 2 * len(rounds) - level[out_pivot]])
    zero = len(rows)
    slots = np.empty(zero, np.int32)
    slots[np.lexsort((rows, read_at))] = np.arange(zero)
    loops, lower, upper = np.split(slots, [n_states, n_states + len(in_source)])
    slot_of = scipy.sparse.csr_array((slots, (rows, columns)), (n_states, n_states))
    edges = np.full(zero + 1, -1, np.int32)
    edges[_look_up(slot_of, sources, targets)] = np.arange(len(sources))

    # Each path source -> pivot -> target adds to the edge source -> target. The addition waits
    # until one end of that edge is eliminated, so that all of its terms come together. A pivot's
    # loop comes first, since its outgoing edges are divided by 1 - loop.
    fan_out = np.repeat(n_out, n_in)
    first = np.repeat(np.arange(len(lower), dtype=np.int32), fan_out)
    second = np.repeat(np.repeat(np.cumsum(n_out) - n_out, n_in), fan_out)
    second += positions_within(fan_out)
    source, target = in_source[first], out_target[second]
    from_level, to_level = level[source], level[target]
    paths = _Terms(
        2 * np.minimum(from_level, to_level) + (source != target),
        _look_up(slot_of, source, target),
        lower[first],
        upper[second],
        np.where(from_level < to_level, loops[source], zero),
    )
    # x / (1 - loop) is x + loop * x / (1 - loop): one more term, which must read x before the rest.
    divide_edges = _Terms(
        2 * level[out_pivot] + 1, upper, loops[out_pivot], upper, loops[out_pivot]
    )
    divide_values = _Terms(level, states, loops, states, loops)
    forward = _Terms(level[in_source], in_source, lower, in_pivot, loops[in_source])
    backward = _Terms(
        2 * len(rounds) - level[out_pivot], out_pivot, upper, out_target, np.full_like(upper, zero)
    )
    return Schedule(
        factor=_pack([divide_edges, paths], zero, zero, costs),
        substitute=_pack([divide_values, forward, backward], zero, 0, costs),
        edges=edges,
    )


def _look_up(matrix: Any, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return matrix[rows, columns] if len(rows) else np.zeros(0, matrix.dtype)


def _pack(parts: list[_Terms], zero: int, idle: int, costs: PacketCosts) -> np.ndarray:
    """Group terms into steps by target, and steps into packets. Padding adds 0 to slot `idle`."""
    terms = _Terms(*map(np.concatenate, zip(*parts, strict=True)))
    keys = terms.level.astype(np.int64) << 32 | terms.target
    order = np.argsort(keys, kind="stable")
    (starts,) = np.nonzero(np.diff(keys[order], prepend=-1))
    n_terms, levels = np.diff(starts, append=len(keys)), terms.level[order[starts]]

    def steps_by_level(depth: int) -> np.ndarray:
        return np.bincount(levels, -(-n_terms // depth)).astype(np.int64)

    steps = {depth: steps_by_level(depth) for depth in (1, 2, 4, 8)}

    def time(shape: tuple[int, int]) -> float:
        depth, width = shape
        return (-(-steps[depth] // width)).sum() * (width * (depth + costs.step) + costs.packet)

    depth, width = min(((depth, 2**k) for depth in steps for k in range(13)), key=time)
    n_steps = -(-n_terms // depth)
    padding = -steps[depth] % width
    first_step = np.cumsum(n_steps) - n_steps + (np.cumsum(padding) - padding)[levels]
    step, term = np.divmod(positions_within(n_terms), depth)
    packet, lane = np.divmod(np.repeat(first_step, n_terms) + step, width)

    n_packets = (steps[depth] + padding).sum() // width
    packets = np.empty((n_packets, 2 + 2 * depth, width), np.int32)
    packets[:] = np.array([idle, zero] + [zero, idle] * depth)[:, None]
    flat, places = packets.reshape(-1), packet * (2 + 2 * depth) * width + lane
    opens = term == 0
    flat[places[opens]] = terms.target[order[opens]]
    flat[width:][places[opens]] = terms.loop[order[opens]]
    places += (2 + 2 * term) * width
    flat[places], flat[width:][places] = terms.left[order], terms.right[order]
    return packets
