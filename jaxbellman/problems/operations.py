"""Queues and inventories. Their rewards are costs, with the sign turned."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbellman.errors import InvalidInputError
from jaxbellman.model import arguments
from jaxbellman.model.mdp import MDP
from jaxbellman.problems.parameters import require_number, require_probability, require_size


def queue(
    n_states: int,
    arrival: float = 0.3,
    service_rates: Sequence[float] = (0.2, 0.35, 0.5),
    holding_cost: float = 1.0,
    service_cost: float = 60.0,
) -> MDP:
    """A birth-death queue of up to `n_states - 1` jobs, whose action picks the service rate.

    A step costs `holding_cost` for each job, plus `service_cost` times the rate cubed.
    """
    rates = arguments.concrete("service_rates", service_rates).astype(float).ravel()
    require_size(n_states=n_states, outcomes=3, **{"the number of service_rates": len(rates)})
    require_probability(arrival=arrival, **{"a service rate": float(rates.min())})
    require_probability(**{"arrival + service rate": float(arrival + rates.max())})
    require_number(holding_cost=holding_cost, service_cost=service_cost)
    jobs = np.arange(n_states)
    shape = (n_states, len(rates), 3)
    successors = np.clip(jobs[:, None, None] + np.array([1, -1, 0]), 0, n_states - 1)
    events = np.stack([np.full_like(rates, arrival), rates, 1 - (arrival + rates)], axis=-1)
    costs = holding_cost * jobs[:, None] + service_cost * rates**3
    return MDP.from_successors(
        np.broadcast_to(successors, shape), np.broadcast_to(events, shape), -costs
    )


def tandem_queue(
    capacity: int, n_stations: int = 2, arrival: float = 0.2, slow: float = 0.15, fast: float = 0.35
) -> MDP:
    """Stations in a row, each with room for `capacity` jobs; a full one blocks the one before.

    The action picks the one station that serves at the fast rate. A step is one arrival or one
    service, drawn in proportion to the rates, and costs 1 for each job.
    """
    require_size(capacity=capacity, n_stations=n_stations)
    n_states = (int(capacity) + 1) ** min(int(n_stations), 64)  # no more could fit
    require_size(n_states=n_states, outcomes=n_stations * (n_stations + 2))
    require_probability(arrival=arrival, slow=slow, fast=fast)
    if not arrival + fast:
        raise InvalidInputError("arrival and fast are both 0; at least one must be above 0")
    sizes = (capacity + 1,) * n_stations
    jobs = np.indices(sizes).reshape(n_stations, -1).T
    # The events: an arrival, and a service at each station.
    moves = np.eye(n_stations + 1, n_stations, dtype=int) - np.eye(
        n_stations + 1, n_stations, -1, int
    )
    after = jobs[:, None] + moves
    possible = ((after >= 0) & (after <= capacity)).all(axis=-1, keepdims=True)
    successors: Any = np.ravel_multi_index(
        tuple(np.moveaxis(np.where(possible, after, jobs[:, None]), -1, 0)), sizes
    )
    rates = np.column_stack(
        [np.full(n_stations, arrival), np.where(np.eye(n_stations), fast, slow)]
    )
    shape = (len(jobs), n_stations, n_stations + 1)
    return MDP.from_successors(
        np.broadcast_to(successors[:, None], shape),
        np.broadcast_to(rates / rates.sum(axis=1, keepdims=True), shape),
        -jobs.sum(axis=1),
    )


def inventory(
    capacity: int,
    max_order: int = 5,
    max_demand: int = 5,
    price: float = 4.0,
    unit_cost: float = 2.0,
    order_cost: float = 2.0,
    holding_cost: float = 0.1,
) -> MDP:
    """Stock from 0 to `capacity`. The action is the order, which arrives at once and must fit.

    Demand is Binomial(`max_demand`, 1/2), and what cannot be met is lost.
    """
    require_size(capacity=capacity, max_order=max_order, max_demand=max_demand)
    require_number(
        price=price, unit_cost=unit_cost, order_cost=order_cost, holding_cost=holding_cost
    )
    stock, order, demand = np.ogrid[: capacity + 1, : max_order + 1, : max_demand + 1]
    on_hand = stock + order
    sold = np.minimum(on_hand, demand)
    left = np.minimum(on_hand - sold, capacity)
    profit = price * sold - unit_cost * order - order_cost * (order > 0) - holding_cost * left
    # In whole numbers, as the coefficients overflow a float from a demand of about 1,000.
    n = int(max_demand)
    ways = itertools.accumulate(range(n), lambda ways, k: ways * (n - k) // (k + 1), initial=1)
    probabilities = np.broadcast_to([count / (1 << n) for count in ways], left.shape)
    return MDP.from_successors(left, probabilities, profit, available=on_hand[..., 0] <= capacity)
