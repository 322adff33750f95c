"""`verify --watch`: check again on each save, in fresh forks of a process that keeps the libraries loaded."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from adapterkit.errors import CannotRun
from adapterkit.verify import pool
from adapterkit.verify.destination import Destination, complain
from adapterkit.verify.options import Options
from adapterkit.verify.plan import Job, plan
from adapterkit.verify.progress import Progress
from adapterkit.verify.reports import text
from adapterkit.verify.results import PackageReport
from adapterkit.verify.runner import conclude, preload
from adapterkit.verify.saves import Saves
from adapterkit.verify.verdicts import judge


class Watch:
    def __init__(self, paths: Sequence[Path], options: Options, destination: Destination) -> None:
        self.paths, self.options, self.destination = paths, options, destination
        self.saves = Saves(paths, options.data)
        self.failing: set[tuple[str, str]] = set()
        """Each package's name, with each contract that has failed and not passed since."""
        self.shown: set[tuple[str, str]] = set()

    def run(self) -> NoReturn:
        self._check(plan(self.paths, self.options))
        while True:
            saved = self.saves.wait()
            self.destination.say("")
            if not saved.isdisjoint(_loaded_files()):
                self._start_afresh()
            try:
                self._check(plan(self.paths, self.options))
            except CannotRun as error:
                complain(str(error))

    def _check(self, jobs: Sequence[Job]) -> None:
        """One pass, last failures first. A save ends it, since the rest would judge old code."""
        self.saves.follow([job.package for job in jobs])
        self.shown.clear()
        progresses = [Progress(job, first={id for name, id in self.failing if name == job.name}) for job in jobs]
        preload(progresses, self.options)
        self.destination.show_status("Checking")
        started = time.monotonic()
        queue = sorted(progresses, key=lambda each: all(name != each.job.name for name, _ in self.failing))
        with closing(pool.run(queue, self.options)) as steps:
            for moved in steps:
                if self.saves.pending():
                    return
                for progress in moved:
                    self._show_failures(judge(progress, progresses, self.options))

        report = conclude(progresses, self.options, started)
        for package in report.packages:
            self._show_failures(package)
        self.failing -= {(result.package, result.id) for result in report.results if result.status == "passed"}
        self.destination.save(report)
        self.destination.say(text.overview(report))
        complain(*report.errors)
        self.destination.say("Watching for changes. Ctrl-C stops.")

    def _show_failures(self, package: PackageReport) -> None:
        header = text.header(package, self.options.device, self.options.seed)
        for result in package.results:
            if result.status == "failed" and (package.name, result.id) not in self.shown:
                self.shown.add((package.name, result.id))
                self.destination.say(f"{header}\n\n{text.failure(result, package)}\n")
        self.failing |= self.shown

    def _start_afresh(self) -> NoReturn:
        self.destination.say("A module that stays loaded has changed, so the libraries load again.")
        self.destination.release()
        os.execv(sys.executable, [sys.executable, "-m", "adapterkit", *sys.argv[1:]])


def _loaded_files() -> set[Path]:
    # Asking a lazy module for an attribute would import more.
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    return {Path(file) for file in files if isinstance(file, str)}
