"""What a sweep shows in a terminal or a log."""

import contextlib
import datetime
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbellman.sweep.manifest import Manifest, Variant
from jaxbellman.sweep.results import Results
from jaxbellman.sweep.summary import Summary

if TYPE_CHECKING:
    from jaxbellman.sweep.plan import Plan

_LINE_SECONDS = 10
_MOST_VARIANTS = 6
_MOST_GAMMAS = 32
_PLACES = ("best", "second", "third")


class Meter:
    """Progress on standard error: a bar on a terminal, and otherwise a line now and then."""

    def __init__(self, stack: contextlib.ExitStack, prefix: str = "") -> None:
        self.stack, self.prefix = stack, prefix
        self.done = 0
        self._show: Callable[[int, int, str], None] | None = None
        self._since = (time.monotonic(), 0)
        self._last_line = -np.inf

    def __call__(self, done: int, total: int) -> None:
        if not total:
            return
        now, (then, before) = time.monotonic(), self._since
        text = f"{self.prefix}{done:,} of {total:,} pairs"
        if done:
            rate = (done - before) / max(now - then, 1e-9)
            left = datetime.timedelta(seconds=round((total - done) / rate))
            text += f", {rate:,.0f} a second, {left} left"
        if not self.done:  # the first chunk also compiles, so the rate starts again after it
            self._since = (now, done)
        self.done = done
        self._show = self._show or (self._bar() if sys.stderr.isatty() else self._line)
        self._show(done, total, text)

    def _line(self, done: int, total: int, text: str) -> None:
        if done == total or time.monotonic() - self._last_line > _LINE_SECONDS:
            self._last_line = time.monotonic()
            print(f"{done / total:4.0%}  {text}", file=sys.stderr, flush=True)

    def _bar(self) -> Callable[[int, int, str], None]:
        from rich import console, progress

        columns = progress.BarColumn(), progress.TaskProgressColumn(), "{task.description}"
        bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
        task = self.stack.enter_context(bar).add_task("")
        return lambda done, total, text: bar.update(
            task, completed=done, total=total, description=text
        )


def describe_plan(plan: "Plan") -> str:
    n_files = sum(variant.n_chunks for variant in plan.manifest.variants)
    return _facts(
        *overview(plan.manifest),
        ("Device", name_devices([device.device_kind for device in plan.devices])),
        ("Memory", f"about {_size(plan.memory_bytes())}, besides JAX, the model and its solver"),
        (
            "Disk",
            f"about {_size(plan.disk_bytes())} in {counted(n_files, 'file')}, "
            f"with {_size(plan.free_disk_bytes())} free",
        ),
        ("Results", str(plan.folder)),
    )


def describe_results(results: Results, n_evaluated: int | None, seconds: float) -> str:
    """`n_evaluated` is the pairs that were not already stored, where that is known."""
    manifest, summaries = results.manifest, results.summaries
    blocks = [_facts(*overview(manifest))]
    for index, variant in enumerate(manifest.variants[:_MOST_VARIANTS]):
        title = f"Variant {index}: {name_point(variant)}\n" if variant.point else ""
        blocks.append(title + _table(list(_best_rows(manifest.gammas, summaries[index]))))
    if any("=" in line for block in blocks[1:] for line in block.splitlines()[1:]):
        blocks.append("A policy marked = ties with the best, within their error bounds.")
    if len(manifest.variants) > _MOST_VARIANTS or len(manifest.gammas) > _MOST_GAMMAS:
        blocks.append("This is a part of the results; the report has the rest.")
    timing = f"{seconds:,.1f} s"
    if n_evaluated is not None and n_evaluated < manifest.n_pairs:
        timing += f"; {counted(manifest.n_pairs - n_evaluated, 'pair')} were already stored"
    closing = ("Time", timing), ("Results", str(results.folder))
    return "\n\n".join([*blocks, _facts(*outcome(results), *closing)])


def overview(manifest: Manifest) -> list[tuple[str, str]]:
    config, variants = manifest.config, manifest.variants

    def span(field: str) -> str:
        sizes = [getattr(variant, field) for variant in variants]
        return " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))

    def names(*keys: str, default: Any) -> str:
        return ", ".join(
            map(str, next((config.grid[k] for k in keys if k in config.grid), [default]))
        )

    source = config.model.problem or config.model.file or config.model.gymnasium
    kind = getattr(config.policies, "file", config.policies.__struct_config__.tag)
    model = names("model.problem", "model.file", "model.gymnasium", default=source)
    kind = names("policies.kind", "policies.file", default=kind)
    grid = f", in each of {len(variants):,} variants" if config.grid else ""
    return [
        ("Model", f"{model}: {span('n_states')} states, {span('n_actions')} actions"),
        (
            "Policies",
            f"{span('n_policies')} ({kind}) at {counted(len(manifest.gammas), 'gamma')}{grid}",
        ),
        ("Pairs", f"{manifest.n_pairs:,}"),
    ]


def outcome(results: Results) -> list[tuple[str, str]]:
    summaries, failures = results.summaries.values(), results.failures
    n_stored = sum(summary.n_pairs for summary in summaries)
    causes = "".join(f"; {count:,} {status}" for status, count in failures.items())
    largest = np.max([summary.largest_bound for summary in summaries], initial=0)
    devices = [
        name_devices(run.devices) + (f" in each of {run.processes} processes" * (run.processes > 1))
        for run in results.manifest.runs
    ]
    return [
        ("Converged", f"{n_stored - failures.total():,} of {n_stored:,}{causes}"),
        ("Largest error bound", f"{largest:.1e}"),
        ("Method", ", ".join(sorted({name for summary in summaries for name in summary.methods}))),
        ("Device", "; ".join(dict.fromkeys(devices))),
    ]


def name_point(variant: Variant) -> str:
    return ", ".join(f"{key} = {value!r}" for key, value in variant.point.items())


def name_devices(kinds: list[str]) -> str:
    return ", ".join(f"{n} x {kind}" if n > 1 else kind for kind, n in Counter(kinds).items())


def name_gammas(gammas: Sequence[float]) -> list[str]:
    """With as few digits as tell them apart, from each other and from 1."""
    for digits in range(6, 17):
        names = [f"{gamma:.{digits}g}" for gamma in gammas]
        if len({*names, "1"}) == len({*gammas, 1.0}):
            return names
    return list(map(repr, gammas))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _best_rows(gammas: list[float], summary: Summary) -> Iterator[list[str]]:
    places = range(max(1, min(len(_PLACES), (summary.best >= 0).sum(axis=1).max())))
    yield ["gamma", *(name for k in places for name in (_PLACES[k], "return")), "error bound"]
    names, ties = name_gammas(gammas), summary.ties_with_best
    for g in np.linspace(0, len(gammas) - 1, min(len(gammas), _MOST_GAMMAS)).round().astype(int):
        row = [names[g]]
        for k in places:
            policy, mark = summary.best[g, k], "=" if k and ties[g, k] else ""
            row += [f"{mark}{policy}", f"{summary.best_return[g, k]:.7g}"] if policy >= 0 else "--"
        yield [*row, f"{summary.largest_bound[g]:.1e}"]


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def _facts(*facts: tuple[str, str]) -> str:
    width = max(len(name) for name, _ in facts)
    return "\n".join(f"{name:{width}}  {text}" for name, text in facts)


def _size(n_bytes: float) -> str:
    for unit in ("kB", "MB", "GB"):
        if (n_bytes := n_bytes / 1000) < 1000:
            return f"{n_bytes:.1f} {unit}"
    return f"{n_bytes / 1000:,.1f} TB"
