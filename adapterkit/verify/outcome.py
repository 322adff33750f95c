"""What happened when one contract ran, as plain data that a worker can send."""

from __future__ import annotations

import traceback
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from adapterkit.contracts import NotApplicable, Violation
from adapterkit.errors import CannotRun
from adapterkit.project import frames
from adapterkit.project.dependencies import missing_dependency
from adapterkit.project.frames import Frame
from adapterkit.project.package import Package
from adapterkit.verify.unique_key import Key

_KEPT_CHARACTERS = 10_000


@dataclass(frozen=True)
class Outcome:
    kind: Literal["passed", "failed", "not applicable", "cannot run", "blocked"]
    message: str = ""
    evidence: str = ""
    case: str = ""
    case_argument: str | None = None
    stack: tuple[Frame, ...] = ()
    place: Frame | None = None
    signature: Hashable = None
    """Equal for failures that are one and the same exception, hang or crash."""
    blocked_by: str | None = None
    remedy: str = ""
    """For a failure to which the contract's own remedy does not apply."""
    output: str = ""
    seconds: float = 0.0
    description: str | None = None
    keys: frozenset[Key] = frozenset()
    refused: tuple[str, ...] = ()


def of_exception(error: BaseException, package: Package, full_trace: bool) -> Outcome:
    if isinstance(error, NotApplicable):
        return Outcome("not applicable", str(error))
    if isinstance(error, CannotRun):
        return Outcome("cannot run", str(error))
    if missing := missing_dependency(error, package):
        return Outcome("cannot run", missing)
    outcome = _of_violation(error, package) if isinstance(error, Violation) else _of_raised(error, package)
    outcome = replace(outcome, message=_clipped(outcome.message), evidence=_clipped(outcome.evidence))
    if full_trace:
        return replace(outcome, evidence=f"{outcome.evidence}\n{''.join(traceback.format_exception(error))}".strip())
    return outcome


def of_incident(message: str, stack: Sequence[Frame], package: Package) -> Outcome:
    """A failure that happened at `stack`."""
    place = frames.culprit(stack, package)
    own = tuple(frame for frame in stack if frames.is_users(frame, package))
    return Outcome("failed", message, stack=own, place=place, signature=(message, place))


def _clipped(text: str) -> str:
    """An error may quote a whole state dict."""
    rest = len(text) - _KEPT_CHARACTERS
    return text if rest <= 0 else f"{text[:_KEPT_CHARACTERS]}... and {rest:,} more characters"


def _of_raised(error: BaseException, package: Package) -> Outcome:
    stacks = [frames.of_exception(each) for each in frames.chain(error)]
    stack = next((stack for stack in stacks if frames.culprit(stack, package)), stacks[0])
    title, _, rest = f"{type(error).__name__}: {error}".removesuffix(": ").partition("\n")
    outcome = of_incident(title, stack, package)
    return replace(outcome, evidence=rest, signature=(type(error).__name__, outcome.place, *stack[-1:]))


def _of_violation(violation: Violation, package: Package) -> Outcome:
    outcome = _of_raised(violation.__cause__, package) if violation.__cause__ else Outcome("failed")
    # For a hook that the package inherits, its class is the place to look.
    suspects = filter(None, [getattr(violation.where, "__self__", None), violation.where])
    suspect = frames.culprit([frame for each in suspects for frame in frames.of_definition(each)], package)
    cause = "" if outcome.message.partition(": ")[2] in violation.message else outcome.message
    return replace(
        outcome,
        message=violation.message,
        evidence=str(violation.evidence) or cause,
        case=str(violation.case or ""),
        case_argument=violation.case.argument if violation.case else None,
        place=outcome.place or suspect,
    )
