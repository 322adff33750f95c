"""One package's way through its contracts: what is left, who may run it, and what has come of the rest."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from adapterkit.contracts import CONTRACTS
from adapterkit.verify.outcome import Outcome
from adapterkit.verify.plan import IMPORTS, Job, causes
from adapterkit.verify.unique_key import Key


class Task(NamedTuple):
    contract: str
    glance: bool = False
    """Whether to try only the first shared cases. That can fail the contract, but never pass it."""


class Progress:
    def __init__(self, job: Job, first: Collection[str] = (), glance: bool = False) -> None:
        """The contracts in `first` run first. With `glance`, a fault that any case shows is found soon after."""
        self.job, self.first = job, first
        self.pending = [id for id in job.contracts if id != IMPORTS]
        self.glances = [id for id in self.pending if glance and CONTRACTS[id].shares_trials]
        self.outcomes: dict[str, Outcome] = {}
        self.description: str | None = None
        self.keys: set[Key] = set()
        self.trials_holder: object = None
        """The worker that holds the shared rollouts."""
        self.notes: dict[str, str] = {}
        """What each running contract last said of its progress."""

    def lanes(self) -> int:
        """How many more workers could be kept busy."""
        sharing = sum(CONTRACTS[id].shares_trials for id in self.pending)
        return len(self.pending) - sharing + (sharing > 0 and self.trials_holder is None)

    def take(self, worker: object, alone: bool) -> Task | None:
        """The next task for this worker. With others to help, it starts on those that only one worker can run."""
        free = self.trials_holder in (None, worker)
        choices = [id for id in self.pending if free or not CONTRACTS[id].shares_trials]
        if not choices:
            return None
        id = min(choices, key=lambda id: (id not in self.first, alone or not CONTRACTS[id].shares_trials))
        if CONTRACTS[id].shares_trials:
            self.trials_holder = worker
            self.glances = [each for each in self.glances if each in self.pending]
            if self.glances and id not in self.first:
                return Task(self.glances.pop(0), glance=True)
        self.pending.remove(id)
        return Task(id)

    def record(self, task: Task, outcome: Outcome) -> None:
        id = task.contract
        self.notes.pop(id, None)
        if task.glance and outcome.kind in ("passed", "not applicable"):
            return
        if id in self.pending:
            self.pending.remove(id)
        if id not in self.outcomes or self.outcomes[id].kind == "passed":  # each worker imports the package
            self.outcomes[id] = outcome
        self.description = self.description or outcome.description
        self.keys |= outcome.keys
        if outcome.kind == "cannot run":
            self._give_up(self._following(id), Outcome("cannot run", outcome.message))
        elif id == IMPORTS and outcome.kind == "failed":
            self._give_up(self._following(id), Outcome("blocked", blocked_by=id))

    def block_after(self, lost: str) -> None:
        """Do not start what would only hang or crash as `lost` did. If that is known, each must answer for itself."""
        if lost not in self.job.package.known_failures:
            sharing = [id for id in self.pending if CONTRACTS[id].shares_trials and CONTRACTS[lost].shares_trials]
            self._give_up({*self._following(lost), *sharing}, Outcome("blocked", blocked_by=lost))

    def _following(self, cause: str) -> list[str]:
        return [id for id in self.pending if cause in causes(id)]

    def _give_up(self, ids: Collection[str], fate: Outcome) -> None:
        self.pending = [id for id in self.pending if id not in ids]
        self.outcomes |= dict.fromkeys(ids, fate)


def status(progresses: Sequence[Progress]) -> str:
    left = sum(id not in each.outcomes for each in progresses for id in each.job.contracts)
    notes = [f"{id}: {note}" for each in progresses for id, note in each.notes.items()]
    return "; ".join([f"Checking: {left} contracts to go", *notes])
