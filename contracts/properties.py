"""Turn a check of one trial into a contract over many cases: try each, get round refusals, shrink a failure."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from adapterkit.calls import Difference
from adapterkit.contracts.cases import Case
from adapterkit.contracts.definition import NotApplicable, Violation
from adapterkit.contracts.refusals import is_refusal, note_refusal
from adapterkit.errors import CannotRun
from adapterkit.hosts.policy import TransportError, Unsupported

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject
    from adapterkit.contracts.trial import Trial

# Contracts run from cause to effect, so later failures are mostly folded away and not worth the rollouts.
FAILURES_TO_SHRINK = 3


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
        """A refused size, CFG or SDE type is replaced, so that it never excuses the rest of the case."""
        refusal = self._refusal_in(subject, case)
        if refusal is None:
            return
        plainest = subject.acceptance.plainest
        if plainest is None:
            raise _as_violation(refusal, case, "the package refuses every size and setting") from refusal
        nearest = subject.acceptance.nearest(case)
        # Each aspect may be accepted alone, and refused beside another.
        at_plainest_size = nearest.but(size=plainest.size, image_size=plainest.image_size)
        for attempt in (nearest,) if self._may_refuse else (nearest, at_plainest_size):
            if attempt != case:
                case, refusal = attempt, self._refusal_in(subject, attempt)
            if refusal is None:
                return
            note_refusal(subject, case, refusal)
        if not self._may_refuse and refusal:
            raise _as_violation(refusal, case) from refusal

    def _refusal_in(self, subject: Subject, case: Case) -> Exception | None:
        """Check the case. Return the error with which the package refused it, if it did."""
        try:
            self.check(subject.trial(case))
        except (NotApplicable, CannotRun):
            raise
        except Unsupported as error:
            raise NotApplicable(str(error)) from None
        except Violation as violation:
            violation.case = case
            raise
        except Exception as error:
            if not is_refusal(error, subject):
                raise _as_violation(error, case) from error
            return error
        return None

    def _shrunk(self, subject: Subject, case: Case, violation: Violation) -> Violation:
        subject.shrunk += 1
        if subject.only_case or not self._shrinks or subject.shrunk > FAILURES_TO_SHRINK:
            return violation
        refused_before = len(subject.refused)
        for change in case.simpler():
            smallest = violation.case or case
            if smallest.but(**change) != smallest:
                try:
                    self._attempt(subject, smallest.but(**change))
                except NotApplicable:
                    pass
                except Violation as simpler:
                    violation = simpler if simpler.message == violation.message else violation
        del subject.refused[refused_before:]
        return violation


def _as_violation(error: Exception, case: Case, message: str | None = None) -> Violation:
    if isinstance(error, TransportError):
        violation = Violation(str(error))
    else:
        violation = Violation(message or f"the package raised {type(error).__name__}", str(error))
    violation.case = case
    return violation


def for_cases(
    *cases: Case, may_refuse: bool = False, shrinks: bool = True
) -> Callable[[Callable[[Trial], None]], Property]:
    """Check these cases, or by default the shared ones. With `may_refuse`, a refusal passes too, and is reported.

    A check that takes many rollouts to fail turns `shrinks` off.
    """
    return lambda check: Property(check, cases, may_refuse, shrinks)
