"""Several processes of one sweep. They share a folder and a few messages, and never an array."""

import itertools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import msgspec
from jax._src import distributed

from jaxbellman.errors import InvalidInputError

T = TypeVar("T")

_POLL_SECONDS = 0.02
_exchanges = itertools.count()


def gather(work: Callable[[], T], kind: Any = None) -> list[T]:
    """Every process's result of `work`, which has type `kind`. If one fails, all raise."""
    if jax.process_count() == 1:
        return [work()]
    try:
        result = work()
    except Exception as error:
        _exchange((None, str(error) or repr(error)))
        raise
    replies = _exchange((result, None))
    for process, (_, failure) in enumerate(replies):
        if failure:
            raise InvalidInputError(f"process {process} stopped: {failure}")
    return [msgspec.convert(result, kind) for result, _ in replies]


def _exchange(message: Any) -> list[Any]:
    # The coordinator's key-value store has no public name. Collectives would do, but they time
    # out while a slower process finishes, and open more ports.
    client: Any = distributed.global_state.client
    topic = f"jaxbellman/{next(_exchanges)}/"
    client.key_value_set_bytes(f"{topic}{jax.process_index():09d}", msgspec.msgpack.encode(message))
    pause = _POLL_SECONDS
    while len(posted := client.key_value_dir_get_bytes(topic)) < jax.process_count():
        time.sleep(pause)  # a blocking call would not hear Ctrl-C
        pause = min(1.2 * pause, 1.0)
    return [msgspec.msgpack.decode(reply) for _, reply in sorted(posted)]
