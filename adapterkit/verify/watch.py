"""`verify --watch`: check again on each save, in fresh forks of a process that keeps the libraries loaded."""

import os
import sys
import time
from collections.abc import Sequence, Set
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
        self.edited: set[str] = set()
        """The packages that were saved, and have not been checked to the end since."""
        self.shown: set[tuple[str, str]] = set()

    def run(self) -> NoReturn:
        self._check(plan(self.paths, self.options), set())
        while True:
            saved = self.saves.wait()
            self.destination.say("")
            if not saved.isdisjoint(_loaded_files()):
                self._start_afresh()
            try:
                self._check(plan(self.paths, self.options), saved)
            except CannotRun as error:
                complain(str(error))

    def _check(self, jobs: Sequence[Job], saved: Set[Path]) -> None:
        """One pass, in the order in which news is likely. A save ends it, since the rest would judge old code."""
        self.saves.follow([job.package for job in jobs])
        self.shown.clear()
        self.edited |= {job.name for job in jobs if any(file.is_relative_to(job.package.path) for file in saved)}
        progresses = [
            Progress(job, first={id for name, id in self.failing if name == job.name}, glance=bool(saved))
            for job in jobs
        ]
        preload(progresses, self.options)
        started = time.monotonic()
        edited = [each for each in progresses if each.job.name in self.edited]
        others = sorted((each for each in progresses if each not in edited), key=lambda each: not each.first)
        if not self._finish(edited, progresses):
            return
        self.edited.clear()
        if edited and others:
            self.destination.say(text.overview(conclude(edited, self.options, started)))
            self.destination.say("Checking the other packages, which may use the saved code.")
        if not self._finish(others, progresses):
            return

        report = conclude(progresses, self.options, started)
        for package in report.packages:
            self._show_failures(package)
        self.failing -= {(result.package, result.id) for result in report.results if result.status == "passed"}
        self.destination.save(report)
        self.destination.say(text.overview(report))
        complain(*report.errors)
        self.destination.say("Watching for changes. Ctrl-C stops.")

    def _finish(self, group: Sequence[Progress], everyone: Sequence[Progress]) -> bool:
        """Check `group`, and show each failure as it comes. False if a save came first."""
        self.destination.show_status("Checking")
        with closing(pool.run(group, self.options)) as steps:
            for moved in steps:
                if self.saves.pending():
                    return False
                for progress in moved:
                    self._show_failures(judge(progress, everyone, self.options))
        return True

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
