"""The exceptions that the library raises."""

from typing import Any


class InvalidInputError(ValueError):
    """A model, policy, gamma or option is wrong. The message names the place and the value."""


class ConvergenceError(RuntimeError):
    """Some members missed their tolerance. `result` has the best values and their true bounds."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result
