"""Turn a check of one trial into a contract over many cases: try each, allow honest refusals, shrink a failure."""

from __future__ import annotations

import dis
import functools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from adapterkit.calls import Difference
from adapterkit.contracts.cases import SQUARE, Case
from adapterkit.contracts.definition import NotApplicable, Violation
from adapterkit.errors import CannotRun
from adapterkit.hosts.policy import TransportError, Unsupported

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject
    from adapterkit.contracts.trial import Trial

# Contracts run from cause to effect, so later failures are mostly folded away and not worth the rollouts.
FAILURES_TO_SHRINK = 3


def is_refusal(error: BaseException, subject: Subject) -> bool:
    """Whether someone raised this on purpose, with a message, as opposed to tripping over a shape or a None."""
    if isinstance(error, Unsupported):
        return True
    frame = list(traceback.walk_tb(error.__traceback__))[-1][0]
    on_purpose = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS" and bool(str(error).strip())
    if Path(frame.f_code.co_filename).is_relative_to(subject.setup.package.path):
        return on_purpose
    from_pipeline = "pipeline" in frame.f_globals.get("__name__", "")
    return on_purpose and from_pipeline and isinstance(error, ValueError | NotImplementedError)


def require_same(difference: Difference | None, message: str, where: Callable[..., object] | type | None) -> None:
    if difference:
        raise Violation(message, str(difference), where)


class Property:
    def __init__(
        self, check: Callable[[Trial], None], cases: tuple[Case, ...], may_refuse: bool, shrinks: bool
    ) -> None:
        self.check, self._cases, self._may_refuse, self._shrinks = check, cases, may_refuse, shrinks
        self.shares_trials = not cases
        functools.update_wrapper(self, check)

    def __call__(self, subject: Subject) -> None:
        subject.load()  # a package that does not load fails on no case in particular
        cases = [subject.only_case] if subject.only_case else self._cases or subject.cases
        skipped: list[NotApplicable] = []
        for case in cases:
            try:
                self._attempt(subject, case)
            except NotApplicable as reason:
                skipped.append(reason)
            except Violation as violation:
                raise self._shrunk(subject, case, violation)  # noqa: B904 (it keeps the package's error as its cause)
        if len(skipped) == len(cases):
            raise skipped[0]

    def _attempt(self, subject: Subject, case: Case) -> None:
        """A package may refuse any geometry but the plainest; the rest of the case is then tried on that one."""
        attempts = dict.fromkeys([case, case.but(size=case.image_size), case.but(size=SQUARE, image_size=SQUARE)])
        for attempt in attempts:
            try:
                return self.check(subject.trial(attempt))
            except (NotApplicable, CannotRun):
                raise
            except Violation as violation:
                violation.case = attempt
                raise
            except Exception as error:
                refused = is_refusal(error, subject)
                if refused and self._may_refuse:
                    return None
                if isinstance(error, Unsupported):
                    raise NotApplicable(str(error)) from None
                if not refused or attempt.size == attempt.image_size == SQUARE:
                    raise _as_violation(error, attempt) from error

    def _shrunk(self, subject: Subject, case: Case, violation: Violation) -> Violation:
        subject.shrunk += 1
        if subject.only_case or not self._shrinks or subject.shrunk > FAILURES_TO_SHRINK:
            return violation
        for change in case.simpler():
            smallest = violation.case or case
            if smallest.but(**change) != smallest:
                try:
                    self._attempt(subject, smallest.but(**change))
                except NotApplicable:
                    pass
                except Violation as simpler:
                    violation = simpler if simpler.message == violation.message else violation
        return violation


def _as_violation(error: Exception, case: Case) -> Violation:
    if isinstance(error, TransportError):
        violation = Violation(str(error))
    else:
        violation = Violation(f"the package raised {type(error).__name__}", str(error))
    violation.case = case
    return violation


def for_cases(
    *cases: Case, may_refuse: bool = False, shrinks: bool = True
) -> Callable[[Callable[[Trial], None]], Property]:
    """Check these cases, or by default the shared ones. With `may_refuse`, a clear error passes too.

    A check that takes many rollouts to fail turns `shrinks` off.
    """
    return lambda check: Property(check, cases, may_refuse, shrinks)
