"""Use every core for work that releases the interpreter lock."""

import functools
import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any


@functools.cache
def n_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def for_each(
    work: Callable[[Any], None], items: Collection[Any], n_threads: int | None = None
) -> None:
    """Call `work` on every item. An error or an interrupt drops those not yet begun."""
    n_threads = min(n_threads or n_cores(), len(items))
    waiting = list(items)[::-1]

    def drain() -> None:
        try:
            while True:
                try:
                    item = waiting.pop()
                except IndexError:
                    return
                work(item)
        finally:
            waiting.clear()

    if n_threads <= 1:
        return drain()
    with ThreadPoolExecutor(n_threads - 1) as pool:
        helpers = [pool.submit(drain) for _ in range(n_threads - 1)]
        drain()
        for helper in helpers:
            helper.result()
