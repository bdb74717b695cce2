"""Run a sweep: find the chunks that are missing, and evaluate one while others are written."""

import contextlib
import datetime
import functools
import itertools
import os
import platform
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import jax
import msgspec

from jaxbellman.errors import ConvergenceError, InvalidInputError
from jaxbellman.sweep import hosts, store
from jaxbellman.sweep.compute import Columns, Worker
from jaxbellman.sweep.config import read_config
from jaxbellman.sweep.manifest import Chunk, Run, read_manifest
from jaxbellman.sweep.plan import Device, Plan, find_devices
from jaxbellman.sweep.results import Results
from jaxbellman.sweep.summary import Summary, add_to, columns_of, summarise

T = TypeVar("T")
Source = str | os.PathLike[str] | Mapping[str, Any]
Progress = Callable[[int, int], None]  # the pairs that this process has stored, and has to

_LIBRARIES = ("jaxbellman", "jax", "jaxlib", "numpy", "scipy", "pyarrow", "gymnasium")


def run(
    config: Source,
    out: str | os.PathLike[str] | None = None,
    *,
    device: Device = "auto",
    overrides: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    throw: bool = True,
) -> Results:
    """Run a sweep, or resume it. After `jax.distributed.initialize`, every process calls this.

    Args:
        config: A TOML file, or its tables as a dictionary.
        out: The folder for the results. For a file, runs/NAME by default.
        device: "auto", "cpu" or "gpu". All local devices of that kind are used.
        overrides: Values that replace the config's, by dotted key: {"policies.count": 100}.
        progress: Called with the pairs that this process has stored so far, and has to in all.
        throw: Whether pairs that miss their tolerance raise `ConvergenceError` at the end.
    """
    with contextlib.ExitStack() as stack:
        sweep = _Sweep(stack)
        hosts.gather(lambda: sweep.open(prepare(config, out, device, overrides)))
        hosts.gather(sweep.join)
        missing = sorted(itertools.chain(*hosts.gather(sweep.survey, list[Chunk])))
        hosts.gather(lambda: sweep.fill(missing, progress or (lambda done, total: None)))
    # Summaries of what other processes stored are read when they are wanted.
    summaries = sweep.summaries if jax.process_count() == 1 else None
    results = Results(sweep.plan.folder, sweep.manifest, summaries=summaries)
    if throw:
        require_convergence(results)
    return results


def prepare(
    config: Source,
    out: str | os.PathLike[str] | None,
    device: Device,
    overrides: Mapping[str, Any] | None,
) -> Plan:
    """Check everything, and write nothing."""
    if isinstance(config, Mapping):
        if out is None:
            raise InvalidInputError("a config that is not a file needs out=, the results folder")
        source, base = config, Path()
    else:
        source, base = Path(config), Path(config).parent
        out = Path("runs", source.stem) if out is None else out
    return Plan(read_config(source, overrides), base, Path(out), find_devices(device))


def require_convergence(results: Results) -> None:
    if failures := results.failures:
        causes = ", ".join(f"{count:,} {status}" for status, count in failures.items())
        raise ConvergenceError(
            f"{failures.total():,} of {results.manifest.n_pairs:,} pairs missed their tolerance "
            f"({causes}). They are stored with their status and their true bounds.",
            results,
        )


class _Sweep:
    """One process's part, in steps. Every process finishes a step before any starts the next."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.stack = stack
        self.summaries: dict[int, Summary] = {}

    def open(self, plan: Plan) -> None:
        self.plan = plan
        if jax.process_index() == 0:
            store.reconcile(plan.folder, plan.manifest)  # a refused run leaves no trace
            plan.require_room()
            self.stack.enter_context(store.claim(plan.folder))
            store.write_manifest(plan.folder, store.reconcile(plan.folder, plan.manifest))

    def join(self) -> None:
        """This also shows that all processes have the same config, inputs and folder."""
        read_manifest(self.plan.folder)
        self.manifest = store.reconcile(self.plan.folder, self.plan.manifest)
        self.n_threads = self.plan.n_writers(self.manifest.variants)

    def survey(self) -> list[Chunk]:
        """The chunks of this process's share that are missing or fail their checksums."""
        folder, missing = self.plan.folder, []

        def inspect(chunk: Chunk) -> tuple[Chunk, Summary | None]:
            stored = store.read_chunk(folder, self.manifest, chunk)
            return chunk, stored and summarise(chunk, columns_of(chunk, stored[0]), stored[1])

        names = set(os.listdir(folder / "results"))
        present = []
        for chunk in _share(self.manifest.chunks()):
            (present if chunk.path(folder).name in names else missing).append(chunk)
        for chunk, summary in _overlap(
            (functools.partial(inspect, c) for c in present), self.n_threads
        ):
            if summary:
                add_to(self.summaries, chunk.variant, summary)
            else:
                missing.append(chunk)
        return missing

    def fill(self, missing: list[Chunk], progress: Progress) -> None:
        if missing and jax.process_index() == 0:
            runs = [*self.manifest.runs, _describe_run(self.plan.devices)]
            self.manifest = msgspec.structs.replace(self.manifest, runs=runs)
            store.write_manifest(self.plan.folder, self.manifest)
        chunks = _share(missing)
        done, total = 0, sum(chunk.size for chunk in chunks) * len(self.plan.gammas)
        progress(done, total)
        for chunk, summary in _overlap(self._evaluate(chunks), self.n_threads):
            add_to(self.summaries, chunk.variant, summary)
            done += summary.n_pairs
            progress(done, total)

    def _evaluate(self, chunks: list[Chunk]) -> Iterator[Callable[[], tuple[Chunk, Summary]]]:
        """Evaluate each chunk, and give the job of storing it."""

        def save(chunk: Chunk, columns: Columns, method: str) -> tuple[Chunk, Summary]:
            store.write_chunk(self.plan.folder, self.manifest, chunk, columns, method)
            return chunk, summarise(chunk, columns, method)

        for index, group in itertools.groupby(chunks, lambda chunk: chunk.variant):
            worker = Worker(self.plan, index, self.manifest.variants[index])
            for chunk in group:
                yield functools.partial(save, chunk, *worker.evaluate(chunk))


def _share(chunks: Iterable[Chunk]) -> list[Chunk]:
    return list(itertools.islice(chunks, jax.process_index(), None, jax.process_count()))


def _overlap(jobs: Iterable[Callable[[], T]], n_threads: int) -> Iterator[T]:
    """Run jobs in threads while the next are made. An interrupt lets those begun finish."""
    running: deque[Future[T]] = deque()
    with ThreadPoolExecutor(n_threads) as pool:
        for job in jobs:
            running.append(pool.submit(job))
            while running and (len(running) > n_threads or running[0].done()):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _describe_run(devices: list[Any]) -> Run:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return Run(
        started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        versions=versions,
        devices=[device.device_kind for device in devices],
        processes=jax.process_count(),
    )
