"""Time a large sweep beside the same work in memory, and a small command beside importing JAX."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import cyclopts

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
LARGE = CONFIGS / "gpu_lake.toml"
SMALL = (CONFIGS / "textbook.toml", CONFIGS / "taxi.toml")


def main(
    *, policies: int = 1_000_000, repeats: int = 3, large: bool = True, small: bool = True
) -> None:
    """Print the figures as JSON. Each time is the median of `repeats` runs, taken in turns.

    Args:
        policies: In the large sweep, at 16 gammas on FrozenLake 8x8.
        repeats: Of each timing.
        large: Whether to measure the large sweep's memory and throughput.
        small: Whether to measure the small commands.
    """
    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        # The commands come first, while this process holds no GPU and little memory.
        if small:
            figures["small"] = small_commands(scratch, repeats)
        if large:
            figures["command"] = large_command(scratch, policies)
            figures["throughput"] = throughput(scratch, policies, repeats)
    print(json.dumps(figures, indent=2))


def small_commands(scratch: str, repeats: int) -> dict[str, dict[str, float]]:
    """With a warm compilation cache: into a new folder, and into one that is finished."""
    commands = {"import jax": lambda: python(scratch, "-c", "import jax")}
    for config in SMALL:
        finished = tempfile.mkdtemp(dir=scratch)
        commands[config.name] = lambda c=config: sweep(scratch, c, tempfile.mkdtemp(dir=scratch))
        commands[f"{config.name}, finished"] = lambda c=config, f=finished: sweep(scratch, c, f)
    for command in commands.values():
        command()
    seconds = medians(commands, repeats)
    return {
        name: {"seconds": round(taken, 2), "times import": round(taken / seconds["import jax"], 2)}
        for name, taken in seconds.items()
    }


def large_command(scratch: str, policies: int) -> dict[str, dict[str, float]]:
    """Memory is flat if a quarter of the policies need as much as all of them."""
    figures = {}
    for count in (policies // 4, policies // 4, policies):  # the first run only fills the caches
        start = time.perf_counter()
        out = tempfile.mkdtemp(dir=scratch)
        peak = sweep(scratch, LARGE, out, "--set", f"policies.count={count}")
        figures[f"{count} policies"] = {
            "seconds": round(time.perf_counter() - start, 2),
            "peak host GB": round(peak / 1e9, 3),
        }
    return figures


def throughput(scratch: str, policies: int, repeats: int) -> dict[str, float]:
    """Both sides are warm, and the loop in memory gets the batch size that suits it best."""
    import jax
    import numpy as np

    import jaxbellman as jb
    from jaxbellman.sweep import Results, run

    def stored() -> Results:
        return run(LARGE, tempfile.mkdtemp(dir=scratch), overrides={"policies.count": policies})

    results = stored()
    mdp, gammas = results.model(), results.gammas

    def in_memory(batch: int, count: int) -> float:
        start, returns = time.perf_counter(), []
        with jax.enable_x64(True):
            for first in range(0, count, batch):
                drawn = jb.policies.dirichlet(mdp, batch, start=first)
                returns.append(np.asarray(jb.evaluate(mdp, drawn, gammas).expected_return))
        return batch * len(returns) / (time.perf_counter() - start)

    def trial(batch: int) -> float:
        in_memory(batch, batch)
        return in_memory(batch, policies // 8)

    batch = max((1 << 12, 1 << 14, 1 << 16), key=trial)
    seconds = medians({"memory": lambda: in_memory(batch, policies), "sweep": stored}, repeats)
    loop_rate = -(-policies // batch) * batch * len(gammas) / seconds["memory"]
    sweep_rate = policies * len(gammas) / seconds["sweep"]
    return {
        "batch in memory": batch,
        "pairs a second in memory": round(loop_rate),
        "pairs a second in the sweep": round(sweep_rate),
        "share": round(sweep_rate / loop_rate, 3),
    }


def medians(work: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(repeats):
        for name, function in work.items():
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken) for name, taken in times.items()}


def sweep(scratch: str, config: Path, out: str, *options: str) -> int:
    return python(scratch, "-m", "jaxbellman", "sweep", str(config), "--out", out, *options)


def python(scratch: str, *arguments: str) -> int:
    """Run Python with caches of its own, and give its peak memory in bytes."""
    # Without stored bytecode, importing JAX would take three times as long and flatter the ratio.
    caches = {
        "XDG_CACHE_HOME": scratch,
        "PYTHONPYCACHEPREFIX": scratch,
        "PYTHONDONTWRITEBYTECODE": "",
    }
    with subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | caches,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(output)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    cyclopts.run(main)
