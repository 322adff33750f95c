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
from adapterkit.verify.progress import Progress, Task, status
from adapterkit.verify.results import Report
from adapterkit.verify.verdicts import judge


def verify(
    paths: Sequence[Path],
    options: Options,
    started: float | None = None,
    show_progress: Callable[[str], None] = lambda line: None,
) -> Report:
    """Check every package under `paths`. Call this only in a process that has not yet computed with torch."""
    started = started or time.monotonic()
    progresses = [Progress(job) for job in plan(paths, options)]
    preload(progresses, options)
    with closing(pool.run(progresses, options)) as steps:
        for _ in steps:
            show_progress(status(progresses))
    return conclude(progresses, options, started)


def preload(progresses: Sequence[Progress], options: Options) -> None:
    """Import the libraries once for all workers. A host that is missing or too old stops only its own packages."""
    refusals: dict[Progress, CannotRun] = {}
    for progress in progresses:
        try:
            hosts.require_release(progress.job.package)
        except CannotRun as error:
            refusals[progress] = error
    runnable = [each for each in progresses if each not in refusals]
    # Importing the engines beside a GPU starts CUDA, which does not survive a fork: each worker imports them.
    if options.device == "cpu":
        refusals |= _preload_hosts(runnable, options)
    else:
        hosts.require_device(options.device)
    if len(refusals) == len(progresses):
        raise CannotRun("; ".join(dict.fromkeys(map(str, refusals.values()))))
    for progress, refusal in refusals.items():
        progress.record(Task(IMPORTS), Outcome("cannot run", str(refusal)))


def _preload_hosts(progresses: Sequence[Progress], options: Options) -> dict[Progress, CannotRun]:
    refusals: dict[Progress, CannotRun] = {}
    for host in dict.fromkeys(each.job.package.host for each in progresses):
        group = [each for each in progresses if each.job.package.host == host]
        try:
            hosts.preload([each.job.package for each in group], options.device, options.require_real_host)
        except CannotRun as error:
            refusals |= dict.fromkeys(group, error)
        else:
            for module in ("adapterkit.contracts.subject", "hypothesis"):
                import_module(module)
    return refusals


def conclude(progresses: Sequence[Progress], options: Options, started: float) -> Report:
    packages = tuple(judge(progress, progresses, options) for progress in progresses)
    return Report(packages, options.seed, options.device, round(time.monotonic() - started, 3))
