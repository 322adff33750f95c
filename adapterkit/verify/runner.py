"""Run the contracts on packages, from paths to report."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from importlib import import_module
from pathlib import Path

from adapterkit import hosts
from adapterkit.errors import CannotRun
from adapterkit.verify import pool
from adapterkit.verify.options import Options
from adapterkit.verify.outcome import Outcome
from adapterkit.verify.plan import IMPORTS, plan
from adapterkit.verify.progress import Progress, Task
from adapterkit.verify.results import Report
from adapterkit.verify.verdicts import judge


def verify(
    paths: Sequence[Path],
    options: Options,
    started: float | None = None,
    show_status: Callable[[str], None] = lambda status: None,
) -> Report:
    """Check every package under `paths`. Call this only in a process that has not yet computed with torch."""
    started = started or time.monotonic()
    progresses = [Progress(job) for job in plan(paths, options)]
    preload(progresses, options)
    with closing(pool.run(progresses, options)) as steps:
        for moved in steps:
            if moved:
                show_status(f"Checking: {sum(len(each.pending) for each in progresses)} contracts to go")
    return conclude(progresses, options, started)


def preload(progresses: Sequence[Progress], options: Options) -> None:
    """Import the libraries once for all workers. A host that is missing stops only its own packages."""
    if options.device != "cpu":
        # Importing the engines beside a GPU starts CUDA, which does not survive a fork: each worker imports them.
        return hosts.require_device(options.device)
    for host in dict.fromkeys(each.job.package.host for each in progresses):
        group = [each for each in progresses if each.job.package.host == host]
        try:
            hosts.preload([each.job.package for each in group], options.device, options.require_real_host)
        except CannotRun as error:
            if len(group) == len(progresses):
                raise
            for progress in group:
                progress.record(Task(IMPORTS), Outcome("cannot run", str(error)))
    for module in ("adapterkit.contracts.subject", "hypothesis"):
        import_module(module)


def conclude(progresses: Sequence[Progress], options: Options, started: float) -> Report:
    packages = tuple(judge(progress, progresses, options) for progress in progresses)
    return Report(packages, options.seed, options.device, round(time.monotonic() - started, 3))
