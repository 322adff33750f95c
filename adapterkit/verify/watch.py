"""`verify --watch`: check again on each save, in fresh forks of a process that keeps the libraries loaded."""

import os
import sys
import time
from collections.abc import Sequence, Set
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from adapterkit.errors import CannotRun
from adapterkit.project.discovery import find_packages
from adapterkit.verify import pool
from adapterkit.verify.destination import UNFINISHED, Destination, complain
from adapterkit.verify.options import Options
from adapterkit.verify.plan import Job, plan
from adapterkit.verify.progress import Progress, status
from adapterkit.verify.reports import text
from adapterkit.verify.results import PackageReport
from adapterkit.verify.runner import conclude, preload
from adapterkit.verify.saves import Saves
from adapterkit.verify.verdicts import judge

_RESTARTED = "ADAPTERKIT_WATCH_RESTARTED"


class Watch:
    def __init__(self, paths: Sequence[Path], options: Options, destination: Destination) -> None:
        self.paths, self.options, self.destination = paths, options, destination
        self.folder = Path.cwd()
        self.saves = Saves(paths, options.data)
        self.failing: set[tuple[str, str]] = set()
        """Each package's name, with each contract that has failed and not passed since."""
        self.edited: set[str] = set()
        """The packages that were saved, and have not been checked to the end since."""
        self.shown: set[tuple[str, str]] = set()

    def run(self) -> NoReturn:
        if os.environ.pop(_RESTARTED, None):
            self._try_pass(set())
        else:
            self._check(self._plan(), set())  # Bad input at the start is no reason to wait.
        while True:
            saved = self.saves.wait()
            self.destination.say("")
            self._try_pass(saved)

    def _try_pass(self, saved: Set[Path]) -> None:
        """Whatever is missing or wrong may be mended by the next save."""
        try:
            os.chdir(self.folder)  # It may have been removed and made again.
            self._withdraw(UNFINISHED)
            if not saved.isdisjoint(_loaded_paths()):
                self._start_afresh()
            self._check(self._plan(), saved)
        except (CannotRun, OSError) as error:
            complain(str(error))
            self._withdraw(str(error))

    def _withdraw(self, reason: str) -> None:
        """A report that went with its folder is not written again, since the folder may be on its way back."""
        if self.destination.file and self.destination.file.exists():
            self.destination.withdraw(reason)

    def _plan(self) -> list[Job]:
        """Each folder is watched before it is read, so that no save falls between the two."""
        self.saves.renew()
        self.saves.follow(find_packages(self.paths, self.options.model))
        return plan(self.paths, self.options)

    def _check(self, jobs: Sequence[Job], saved: Set[Path]) -> None:
        """One pass, in the order in which news is likely. A save ends it, since the rest would judge old code."""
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
        with closing(pool.run(group, self.options)) as steps:
            for moved in steps:
                if self.saves.pending():
                    return False
                self.destination.show_progress(status(group))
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
        os.environ[_RESTARTED] = "1"
        os.execv(sys.executable, [sys.executable, "-m", "adapterkit", *sys.argv[1:]])


def _loaded_paths() -> set[Path]:
    """The files of the modules that stay loaded, and the folders above them."""
    # Asking a lazy module for an attribute would import more.
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    paths = {Path(file) for file in files if isinstance(file, str)}
    folders = {path.parent for path in paths}
    return paths.union(folders, *(folder.parents for folder in folders))
