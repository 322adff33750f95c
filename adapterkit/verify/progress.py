"""One package's way through its contracts: what is left, who may run it, and what has come of the rest."""

from collections.abc import Collection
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
        self.stopped = False
        """Whether the package does not import or cannot be run, so that no contract is worth starting."""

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
        if task.glance and outcome.kind in ("passed", "not applicable"):
            return
        if id in self.pending:
            self.pending.remove(id)
        if id not in self.outcomes or self.outcomes[id].kind == "passed":  # each worker imports the package
            self.outcomes[id] = outcome
        self.description = self.description or outcome.description
        self.keys |= outcome.keys
        if outcome.kind == "cannot run" or (id == IMPORTS and outcome.kind == "failed"):
            self.stopped = True
            self.pending.clear()

    def block_after(self, lost: str) -> None:
        """Do not start what would only hang or crash as `lost` did."""
        for id in list(self.pending):
            if lost in causes(id) or (CONTRACTS[id].shares_trials and CONTRACTS[lost].shares_trials):
                self.pending.remove(id)
                self.outcomes[id] = Outcome("blocked", blocked_by=lost)
