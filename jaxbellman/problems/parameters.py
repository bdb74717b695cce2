"""Checks on the parameters of a problem."""

import math
from numbers import Real
from typing import Any

import numpy as np

from jaxbellman.errors import InvalidInputError
from jaxbellman.model import arguments
from jaxbellman.numerics import memory

_BYTES_PER_OUTCOME = 100


def require_size(**sizes: int) -> None:
    """Each must be a positive integer, and their product is the number of outcomes."""
    n_outcomes = math.prod(arguments.count(name, size) for name, size in sizes.items())
    advice = "Make it smaller."
    if n_outcomes > 10**18:
        raise InvalidInputError(f"The model would have more than 10^18 transitions. {advice}")
    size = f"A model with {n_outcomes:,} transitions"
    memory.require(_BYTES_PER_OUTCOME * n_outcomes, size, advice)


def require_probability(**probabilities: float) -> None:
    for name, probability in probabilities.items():
        if not (_is_number(probability) and 0 <= probability <= 1):
            raise InvalidInputError(f"{name} is {probability!r}; it must be from 0 to 1")


def require_number(**numbers: float) -> None:
    for name, number in numbers.items():
        if not _is_number(number):
            raise InvalidInputError(f"{name} is {number!r}; it must be a finite number")


def generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(arguments.count("seed", seed, least=0))


def _is_number(given: Any) -> bool:
    return isinstance(given, Real) and math.isfinite(given)
