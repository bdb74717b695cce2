"""The sweep and report commands."""

import contextlib
import sys
import time
from pathlib import Path
from typing import Annotated, Literal

import cyclopts
from cyclopts import Parameter

from jaxbellman.cli import cache

_Flag = Annotated[bool, Parameter(negative=())]


def register(app: cyclopts.App) -> None:
    app.command(sweep)


def sweep(
    config: Path,
    /,
    *,
    out: Path | None = None,
    device: Literal["auto", "cpu", "gpu"] = "auto",
    overrides: Annotated[list[str] | None, Parameter(name="--set", negative=())] = None,
    dry_run: _Flag = False,
) -> None:
    """Evaluate the policies and gammas of a config, and store the results. Run again to resume.

    Args:
        config: A TOML file.
        out: The folder for the results: runs/NAME by default, for a config NAME.toml.
        device: The kind of device. All local devices of that kind are used.
        overrides: key=value, in place of the config's, such as policies.count=100. Repeatable.
        dry_run: Check the config, and give the pairs, memory and disk that it needs.
    """
    started = time.monotonic()
    import jax

    from jaxbellman.sweep import runner, terminal
    from jaxbellman.sweep.config import parse_override

    changes = dict(map(parse_override, overrides or ()))
    cache.enable()
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")  # leaves a GPU's memory to others
    if dry_run:
        print(terminal.describe_plan(runner.prepare(config, out, device, changes)))
        return
    with contextlib.ExitStack() as stack:
        meter = terminal.Meter(stack)
        try:
            results = runner.run(
                config, out, device=device, overrides=changes, progress=meter, throw=False
            )
        except KeyboardInterrupt:
            print("jaxbellman: interrupted. Run the same command to resume.", file=sys.stderr)
            sys.exit(130)
    print(terminal.describe_results(results, meter.done, time.monotonic() - started))
    runner.require_convergence(results)
