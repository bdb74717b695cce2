"""Checks on the parameters of a problem."""

import math

from jaxbellman.errors import InvalidInputError
from jaxbellman.model import arguments
from jaxbellman.numerics import memory

_BYTES_PER_OUTCOME = 100


def require_size(**sizes: int) -> None:
    """Each must be a positive integer, and their product is the number of outcomes."""
    n_outcomes = math.prod(arguments.count(name, size) for name, size in sizes.items())
    memory.require(
        _BYTES_PER_OUTCOME * n_outcomes,
        f"A model with {n_outcomes:,} transitions",
        "Make it smaller.",
    )


def require_probability(**probabilities: float) -> None:
    for name, probability in probabilities.items():
        if not (isinstance(probability, int | float) and 0 <= probability <= 1):
            raise InvalidInputError(f"{name} is {probability!r}; it must be from 0 to 1")
