"""Ready-made models. All are built without a Python loop over states."""

from jaxbellman.problems.grids import grid_world, open_grid
from jaxbellman.problems.operations import inventory, queue, tandem_queue
from jaxbellman.problems.synthetic import chain, cycle, garnet, random_dense

__all__ = [
    "chain",
    "cycle",
    "garnet",
    "grid_world",
    "inventory",
    "open_grid",
    "queue",
    "random_dense",
    "tandem_queue",
]
