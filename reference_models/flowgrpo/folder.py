"""A run's folder. Whenever the process dies, what lies there is whole and can be resumed."""

import dataclasses
import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import safetensors.torch
import torch
from pydantic import TypeAdapter

from adapterkit.errors import CannotRun
from adapterkit.reference_models.flowgrpo.settings import Settings

FORMAT_VERSION = 1
RUNS = Path("runs")
SETTINGS = "settings.json"
METRICS = "metrics.jsonl"
CHECKPOINT = "checkpoint.safetensors"
PARTIAL = ".partial"


class RunFolder:
    """Only the leading rank `writes`; on the others, writing does nothing.

    Without a `path` it is the next of runs/1, runs/2, ... or, to `resume`, the last of them.
    """

    def __init__(self, path: Path | None, resume: bool, writes: bool) -> None:
        self.path = path or RUNS / str(_last_number() + (not resume))
        if path is None and resume and not self.path.exists():
            raise CannotRun(f"there is no run in {RUNS}/ to resume: name its folder with --out")
        self.is_numbered = path is None and not resume
        self.resume = resume
        self.writes = writes
        self.history: list[dict[str, float]] = []
        """The metrics of each step so far."""
        self.fingerprints: dict[str, str] | None = None
        """Of the data, the reward's code and the model. Runs that adapterkit 0.2.0 began have none."""

    @contextmanager
    def claimed(self) -> Iterator[Settings | None]:
        """Keep other runs out, and yield the saved settings. A folder made here goes again if it stays empty."""
        with ExitStack() as stack:
            if self.writes:
                if self.resume:
                    self.saved_settings()  # A mistyped folder is refused before it is made.
                with self._writing():
                    missing = sum(not folder.exists() for folder in (self.path, *self.path.parents))
                    self._make()
                    stack.enter_context(self._locked())
                    stack.callback(self._remove_if_empty, missing)
                    if not os.access(self.path, os.W_OK):
                        raise CannotRun(f"cannot write to {self.path}: it is read-only")
            saved = self.saved_settings()
            stack.callback(self._remove_partial)  # Only now is the folder known to be a run's.
            yield saved

    def stop_writing(self) -> None:
        self.writes = False

    def saved_settings(self) -> Settings | None:
        """The settings of the run that is here, if any. Refuses a folder that must not be written to."""
        with self._reading(""):
            if not self.path.exists() or not {entry.name for entry in self.path.iterdir()} - {PARTIAL}:
                if self.resume:
                    raise CannotRun(f"there is no run in {self.path} to resume: check --out, or leave out --resume")
                return None
        if not self.resume:
            raise CannotRun(f"{self.path} is not empty: pass --resume to continue a run there, or choose another --out")
        with self._reading(SETTINGS) as file:
            saved = json.loads(file.read_bytes())
            self._require_known_format(saved["format_version"])
            self.fingerprints = TypeAdapter(dict[str, str] | None).validate_python(saved.get("fingerprints"))
            return TypeAdapter(Settings).validate_python(saved["settings"])

    @property
    def has_checkpoint(self) -> bool:
        return os.path.exists(self.path / CHECKPOINT)

    def load(self) -> dict[str, torch.Tensor] | None:
        """The last checkpoint's tensors. `history` is set to the steps that led to it."""
        if not self.resume or not self.has_checkpoint:
            return None
        with self._reading(CHECKPOINT) as file:
            with safetensors.safe_open(file, "pt") as checkpoint:
                header = json.loads(checkpoint.metadata()["adapterkit"])
            self._require_known_format(header["format_version"])
            self.history = header["history"]
            return safetensors.torch.load(file.read_bytes())

    def begin(self, settings: Settings) -> None:
        """Write the settings, and drop the metrics of steps after the checkpoint."""
        content = {
            "format_version": FORMAT_VERSION,
            "settings": dataclasses.asdict(settings),
            "fingerprints": self.fingerprints,
        }
        self.write(SETTINGS, json.dumps(content, indent=2).encode())
        self.write(METRICS, "".join(json.dumps(line) + "\n" for line in self.history).encode())

    def log(self, metrics: dict[str, float]) -> None:
        self.history.append(metrics)
        if self.writes:
            with self._writing(), (self.path / METRICS).open("a") as file:
                file.write(json.dumps(metrics) + "\n")

    def save(self, state: dict[str, torch.Tensor]) -> None:
        header = json.dumps({"format_version": FORMAT_VERSION, "history": self.history})
        self.write(CHECKPOINT, safetensors.torch.save(state, {"adapterkit": header}))

    def write(self, name: str, content: bytes) -> None:
        """Replace a file in one move."""
        if not self.writes:
            return
        partial = self.path / PARTIAL
        with self._writing():
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)

    def how_to_resume(self) -> str:
        if not self.writes:
            return ""
        if not self.has_checkpoint:
            return "No checkpoint had been written yet."
        return f"The last checkpoint in {self.path} is whole: run the command again with --resume."

    def _make(self) -> None:
        while True:
            try:
                return self.path.mkdir(parents=True, exist_ok=not self.is_numbered)
            except FileExistsError:
                if not self.is_numbered or not self.path.exists():
                    raise
                self.path = RUNS / str(int(self.path.name) + 1)  # Another run has just taken this number.

    @contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CannotRun(f"another run is writing to {self.path}") from None
            yield
        finally:
            os.close(descriptor)

    def _remove_partial(self) -> None:
        if self.writes:
            (self.path / PARTIAL).unlink(missing_ok=True)

    def _remove_if_empty(self, levels: int) -> None:
        with suppress(OSError):
            for folder in (self.path, *self.path.parents)[:levels]:
                folder.rmdir()

    def _require_known_format(self, version: object) -> None:
        if version != FORMAT_VERSION:
            raise CannotRun(f"{self.path} has format version {version}, and this adapterkit reads {FORMAT_VERSION}")

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except (OSError, ValueError, KeyError, TypeError, RecursionError, safetensors.SafetensorError) as error:
            raise CannotRun(f"cannot read {self.path / name} as part of a run: {error}") from error

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CannotRun(f"cannot write to {self.path}: {error.strerror}. {self.how_to_resume()}") from error


def _last_number() -> int:
    return max((int(run.name) for run in RUNS.glob("*") if run.name.isdecimal()), default=0)
