"""Keep each core busy with a worker until every contract has an outcome."""

import os
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import wait

from adapterkit.interrupts import uninterrupted
from adapterkit.project import frames
from adapterkit.verify.options import Options
from adapterkit.verify.outcome import Outcome
from adapterkit.verify.plan import IMPORTS
from adapterkit.verify.progress import Progress, Task
from adapterkit.verify.worker import Worker

MAX_WORKERS = 4
"""Each worker holds its own models, so memory sets the limit before cores do."""

_TICK_SECONDS = 0.05
_PROBE_SECONDS = 1.0
_HANG_REMEDY = "Find what the code waits for. If it is only slow, raise --timeout."

Place = tuple[str, str]
"""A file and a function of the user's. Both are empty for anywhere in the libraries."""


@dataclass
class _Seat:
    worker: Worker
    progress: Progress
    probes: int = 0
    last_seen: Place | None = None


def run(progresses: Sequence[Progress], options: Options) -> Generator[list[Progress], None, None]:
    """Yield the packages that have moved on, many times a second. Closing this ends every worker."""
    seats: list[_Seat] = []
    hangs: dict[tuple[Progress, Place], str] = {}
    try:
        while True:
            while len(seats) < _cores() and (progress := _neediest(progresses, seats)):
                with uninterrupted():
                    seats.append(_Seat(Worker(progress.job.package, options), progress))
                seats[-1].worker.begin(Task(IMPORTS))
            if not seats:
                return
            wait([end for seat in seats for end in (seat.worker.connection, seat.worker.output)], _TICK_SECONDS)
            moved = []
            for seat in list(seats):
                if outcome := seat.worker.poll() or _stop_if_hung(seat, hangs, options.time_limit):
                    _advance(seat, outcome, seats)
                    moved.append(seat.progress)
                elif seat.worker.note:
                    seat.progress.notes[seat.worker.task.contract] = seat.worker.note
            yield moved
    finally:
        with uninterrupted():
            for seat in seats:
                seat.worker.close()


def _cores() -> int:
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(available or 1, MAX_WORKERS)


def _neediest(progresses: Sequence[Progress], seats: Sequence[_Seat]) -> Progress | None:
    """The package with the fewest workers among those that have work for one more."""
    workers = {}
    for progress in progresses:
        running = [seat.worker.task.contract for seat in seats if seat.progress is progress]
        unstarted = not running and not progress.outcomes
        if unstarted or progress.lanes() > running.count(IMPORTS):
            workers[progress] = len(running)
    return min(workers, key=workers.__getitem__, default=None)


def _advance(seat: _Seat, outcome: Outcome, seats: list[_Seat]) -> None:
    worker, progress = seat.worker, seat.progress
    progress.record(worker.task, outcome)
    if outcome.kind in ("failed", "blocked") and not worker.alive:
        progress.block_after(worker.task.contract)
    elif following := progress.take(worker, alone=sum(each.progress is progress for each in seats) == 1):
        seat.probes, seat.last_seen = 0, None
        worker.begin(following)
        return
    if progress.trials_holder is worker:
        progress.trials_holder = None
    with uninterrupted():
        seats.remove(seat)
        worker.close()


def _stop_if_hung(seat: _Seat, hangs: dict[tuple[Progress, Place], str], timeout: float) -> Outcome | None:
    """Wait out a hang once. After that, stop a worker that two looks in a row find in the same function."""
    worker, progress = seat.worker, seat.progress
    if worker.quiet_seconds > timeout:
        outcome = worker.abandon(f"hung: no result within {timeout:g} s (--timeout)")
        place = _place(outcome.place)
        if worker.task.contract not in worker.package.known_failures:
            hangs.setdefault((progress, place), worker.task.contract)
        return replace(outcome, signature=place, remedy=_HANG_REMEDY)
    if worker.quiet_seconds < _PROBE_SECONDS:
        seat.probes, seat.last_seen = 0, None
    if any(hung is progress for hung, _ in hangs) and worker.quiet_seconds > (seat.probes + 1) * _PROBE_SECONDS:
        place, before = _place(frames.culprit(worker.stack(), worker.package)), seat.last_seen
        seat.probes, seat.last_seen = seat.probes + 1, place
        if place == before and (progress, place) in hangs:
            worker.kill()
            return Outcome("blocked", blocked_by=hangs[progress, place], seconds=worker.seconds)
    return None


def _place(frame: frames.Frame | None) -> Place:
    return (frame.file, frame.function) if frame else ("", "")
