"""`verify --watch`: check again on each save, in fresh forks of a process that keeps the libraries loaded."""

import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import takewhile
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

import watchfiles

from adapterkit.errors import CannotRun
from adapterkit.project.discovery import is_searched
from adapterkit.verify import pool
from adapterkit.verify.destination import Destination, complain
from adapterkit.verify.options import Options
from adapterkit.verify.plan import Job, plan
from adapterkit.verify.progress import Progress
from adapterkit.verify.reports import text
from adapterkit.verify.results import PackageReport
from adapterkit.verify.runner import conclude, preload
from adapterkit.verify.verdicts import judge

_SUFFIXES = {".py", ".toml", ".json", ".jinja", ".yaml", ".yml", ".sh", ".parquet", ".safetensors"}

Saves = SimpleQueue[set[Path]]
Failures = set[tuple[str, str]]
"""Package names with contract ids."""


def watch(paths: Sequence[Path], options: Options, destination: Destination) -> NoReturn:
    jobs = plan(paths, options)
    failures: Failures = set()
    with _saves(_folders(paths, jobs), destination.file) as saves:
        preload([Progress(job) for job in jobs], options)
        while True:
            try:
                _check(plan(paths, options), options, destination, failures, saves)
            except CannotRun as error:
                complain(str(error))
            saved = saves.get()
            while not saves.empty():
                saved |= saves.get()
            destination.say("")
            if not saved.isdisjoint(_loaded_files()):
                destination.say("A module that stays loaded has changed: starting afresh.")
                destination.release()
                os.execv(sys.executable, [sys.executable, "-m", "adapterkit", *sys.argv[1:]])


def _check(jobs: Sequence[Job], options: Options, destination: Destination, failures: Failures, saves: Saves) -> None:
    """One pass, last failures first. A save ends it, since the rest would judge old code."""
    started = time.monotonic()
    progresses = [Progress(job, first={id for name, id in failures if name == job.name}) for job in jobs]
    preload(progresses, options)
    shown: Failures = set()

    def show(package: PackageReport) -> None:
        for result in package.results:
            if result.status == "failed" and (package.name, result.id) not in shown:
                shown.add((package.name, result.id))
                failures.add((package.name, result.id))
                destination.say(
                    f"{text.header(package, options.device, options.seed)}\n\n{text.failure(result, package)}\n"
                )

    failing = {name for name, _ in failures}
    with closing(pool.run(sorted(progresses, key=lambda each: each.job.name not in failing), options)) as steps:
        for progress in steps:
            if not saves.empty():
                return
            if progress:
                show(judge(progress, progresses, options))

    report = conclude(progresses, options, started)
    for package in report.packages:
        show(package)
    failures.intersection_update((result.package, result.id) for result in report.results if result.status == "failed")
    destination.save(report)
    destination.say(text.overview(report))
    complain(*report.errors)
    destination.say("Watching for changes. Ctrl-C stops.")


def _folders(paths: Sequence[Path], jobs: Sequence[Job]) -> set[Path]:
    """Everywhere that the user's code comes from."""
    folders = {path.resolve() for path in paths}
    for package in (job.package for job in jobs):
        folders |= {package.path, *filter(is_searched, package.search_path)}
    return folders


@contextmanager
def _saves(folders: set[Path], report: Path | None) -> Iterator[Saves]:
    saves: Saves = SimpleQueue()
    stop = threading.Event()
    own = report and report.resolve()

    def matters(_: watchfiles.Change, name: str) -> bool:
        file = Path(name)
        if file == own or file.name.startswith(".") or not (file.suffix in _SUFFIXES or file.is_dir()):
            return False
        return all(map(is_searched, takewhile(lambda folder: folder not in folders, (file, *file.parents))))

    def listen() -> None:
        for changes in watchfiles.watch(*folders, watch_filter=matters, stop_event=stop, ignore_permission_denied=True):
            saves.put({Path(name) for _, name in changes})

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    try:
        yield saves
    finally:
        stop.set()
        listener.join()


def _loaded_files() -> set[Path]:
    # Asking a lazy module for an attribute would import more.
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    return {Path(file) for file in files if isinstance(file, str)}
