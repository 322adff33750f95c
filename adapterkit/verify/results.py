"""The one result model. Every report, and pytest, is made from it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

from adapterkit import __version__

Status = Literal["passed", "failed", "skipped", "known"]


@dataclass(frozen=True)
class Result:
    package: str
    id: str
    status: Status
    message: str = ""
    evidence: str = ""
    case: str = ""
    why: str = ""
    remedy: str = ""
    file: str | None = None
    line: int | None = None
    function: str | None = None
    traceback: str = ""
    """The user's own frames."""
    output: str = ""
    """The end of what was printed while the contract ran."""
    reproduce: str = ""
    blocked_by: str | None = None
    """The failed contract that this one's failure is folded under, or that kept it from running."""
    reason: str | None = None
    """Why pyproject.toml accepts this known failure, or exempts the package."""
    error: bool = False
    """Whether the contract was skipped though it had to run."""
    seconds: float = 0.0
    refused: tuple[str, ...] = ()
    """What the package refused, on purpose, while the contract ran."""


@dataclass(frozen=True)
class PackageReport:
    name: str
    path: str
    description: str
    """The host and the model that really ran."""
    results: tuple[Result, ...]

    @property
    def refused(self) -> list[str]:
        return list(dict.fromkeys(refusal for result in self.results for refusal in result.refused))

    @property
    def exit_code(self) -> int:
        if any(result.status == "failed" for result in self.results):
            return 1
        return 2 if any(result.error for result in self.results) else 0


@dataclass(frozen=True)
class Report:
    packages: tuple[PackageReport, ...]
    seed: int
    device: str
    seconds: float
    stopped: str | None = None
    """Why the run gave no verdict. It then has no packages."""

    @property
    def results(self) -> list[Result]:
        return [result for package in self.packages for result in package.results]

    @property
    def no_verdict(self) -> str | None:
        """Why nothing was checked, if no result says so."""
        if all(result.status == "skipped" and not result.error for result in self.results):
            return self.stopped or "nothing was checked: every selected contract was skipped"
        return None

    @property
    def errors(self) -> list[str]:
        """What could not be run, with each cause given once."""
        if self.no_verdict:
            return [self.no_verdict]
        packages: dict[str, dict[str, None]] = {}
        for result in self.results:
            if result.error:
                packages.setdefault(result.message, {})[result.package] = None
        return [f"{', '.join(names)}: {message}" for message, names in packages.items()]

    @property
    def exit_code(self) -> int:
        if self.no_verdict:
            return 2
        return max(package.exit_code for package in self.packages)

    def to_json(self) -> str:
        document = {
            "version": __version__,
            "exit_code": self.exit_code,
            "errors": self.errors,
            "seed": self.seed,
            "device": self.device,
            "seconds": self.seconds,
            "packages": [
                {"name": package.name, "path": package.path, "description": package.description}
                for package in self.packages
            ],
            "results": [asdict(result) for result in self.results],
        }
        return json.dumps(document, indent=2)

    @classmethod
    def from_json(cls, text: str) -> Report:
        document: dict[str, Any] = json.loads(text)
        results = [Result(**result | {"refused": tuple(result["refused"])}) for result in document["results"]]
        packages = tuple(
            PackageReport(**package, results=tuple(result for result in results if result.package == package["name"]))
            for package in document["packages"]
        )
        stopped = None if packages else document["errors"][0]
        return cls(packages, document["seed"], document["device"], document["seconds"], stopped)
