"""The options of `new`, checked against each other."""

import keyword
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from adapterkit.errors import CannotRun
from adapterkit.records import Host
from adapterkit.scaffold.target import Target, check_name, is_hub_id


@dataclass(frozen=True)
class Request:
    """Each field is the command-line option of that name; `source` is `--from`."""

    name: str
    out: Path = Path()
    like: str | None = None
    source: str | None = None
    pipeline: str | None = None
    rollout_base: str | None = None
    profile: Path | None = None
    extends: str | None = None
    mode: str | None = None
    host: Host = "verl-omni"

    def __post_init__(self) -> None:
        check_name(self.name)
        for option, value in self._options().items():
            if not value:
                raise CannotRun(f"{option} is empty")
            if option in ("--pipeline", "--rollout-base", "--extends") and not _is_reference(value):
                raise CannotRun(f"{option} takes module:Class, not {value!r}")
        if self.like and (self.source or self.profile):
            raise CannotRun(f"--like and {'--from' if self.source else '--profile'} exclude each other")
        if (self.pipeline or self.rollout_base) and not (self.source or self.profile):
            raise CannotRun("--pipeline and --rollout-base need the checkpoint to trace: add --from CHECKPOINT")
        if self.host == "unirl" and (self.extends or self.rollout_base):
            raise CannotRun("--extends and --rollout-base are for --host verl-omni")

    def _options(self) -> dict[str, str]:
        options = {
            "--like": self.like,
            "--from": self.source,
            "--pipeline": self.pipeline,
            "--rollout-base": self.rollout_base,
            "--profile": self.profile,
            "--extends": self.extends,
            "--mode": self.mode,
            "--host": None if self.host == Request.host else self.host,
        }
        return {option: str(value) for option, value in options.items() if value is not None}

    @property
    def target(self) -> Target:
        options = self._options()
        # The command is written into the package, where a path of this machine would mean nothing to others.
        if self.source and not is_hub_id(self.source):
            options["--from"] = "CHECKPOINT"
        if self.profile:
            options["--profile"] = "FILE"
        return Target(self.name, self.out, self._command(options))

    @property
    def tracing_command(self) -> str:
        """The command that writes the same package again, from the user's own pipeline."""
        options = {option: value for option, value in self._options().items() if option != "--like"}
        options |= {"--from": "CHECKPOINT", "--pipeline": "module:Class"}
        if self.host == "verl-omni":
            options["--rollout-base"] = "module:Class"
        if self.out != Path():
            options["--out"] = str(self.out)
        return f"{self._command(options)} --force"

    def _command(self, options: dict[str, str]) -> str:
        return shlex.join(["adapterkit", "new", self.name, *(word for option in options.items() for word in option)])

    @property
    def edit(self) -> bool | None:
        """Whether the model is to take a condition image, if anything says so."""
        if self.mode:
            return self.mode == "edit"
        return True if self.extends or self.target.suggests_editing else None


def _is_reference(text: str) -> bool:
    names = re.split("[.:]", text)
    is_shaped = re.fullmatch(r"[\w.]+:\w+", text, re.ASCII)
    return bool(is_shaped) and all(name.isidentifier() and not keyword.iskeyword(name) for name in names)
