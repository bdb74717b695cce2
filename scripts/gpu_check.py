"""Run the tests, the benchmark and a large sweep on a GPU, and gather the results as JSON."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

import cyclopts

ROOT = Path(__file__).parent.parent
Stage = Literal["tests", "benchmark", "sweep"]


def main(*stages: Stage, rehearse: bool = False, out: Path = Path("runs/gpu")) -> None:
    """Write `check.json` to the output folder. The exit status is 1 if any stage fails.

    Args:
        stages: Which to run; all by default.
        rehearse: Run on the CPU at small sizes instead, to try the command out.
        out: The folder for the results.
    """
    out.mkdir(parents=True, exist_ok=True)
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # Naming the platform makes JAX fail, rather than fall back, where there is no GPU.
    environment = os.environ | {
        "PYTHONPATH": paths,
        "JAX_PLATFORMS": "cpu" if rehearse else "cuda,cpu",
    }
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        commands = {
            "tests": [
                "-m",
                "pytest",
                "-q",
                "--tb=short",
                "-n",
                str(min(os.cpu_count() or 1, 15)),
                "--dist",
                "worksteal",
            ],
            "benchmark": ["scripts/benchmark.py", "--suite", "gpu", "--out", str(out.resolve())],
            "sweep": ["scripts/sweep.py", "configs/gpu_lake.toml", "--out", f"{scratch}/lake"],
        }
        if rehearse:
            commands["benchmark"] += [
                "--states",
                "0.002",
                "--policies",
                "0.001",
                "--peer-seconds",
                "0.1",
            ]
        commands["sweep"] += ["--set", "policies.count=1000"] if rehearse else ["--device", "gpu"]
        for stage in stages or commands:
            began = time.perf_counter()
            status = subprocess.call([sys.executable, *commands[stage]], cwd=ROOT, env=environment)
            results[stage] = {"passed": status == 0, "seconds": time.perf_counter() - began}
            if stage == "benchmark" and status == 0:
                results[stage] |= json.loads((out / "gpu.json").read_text())
            (out / "check.json").write_text(json.dumps(results, indent=1))
    sys.exit(not all(result["passed"] for result in results.values()))


if __name__ == "__main__":
    cyclopts.run(main)
