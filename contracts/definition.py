"""What a contract is, and the registry of all of them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from adapterkit.records import Host

if TYPE_CHECKING:
    from adapterkit.contracts.cases import Case
    from adapterkit.contracts.subject import Subject

VERL_OMNI: tuple[Host, ...] = ("verl-omni",)


class Violation(Exception):
    """The package breaks a contract. If the package raised, that exception is the `__cause__`."""

    def __init__(self, message: str, evidence: str = "", where: Callable[..., object] | type | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.evidence = evidence
        """The first value that differs, and what it should be."""
        self.where = where
        """The function or class of the package that is most likely at fault."""
        self.case: Case | None = None
        """The smallest case that shows the fault."""


class NotApplicable(Exception):
    """The contract says nothing about this package. The message is the reason."""


@dataclass(frozen=True)
class Contract:
    id: str
    summary: str
    """The rule in one line: the first line of the check's docstring."""
    why: str
    """The harm of breaking it: the rest of the docstring."""
    remedy: str
    check: Callable[[Subject], None]
    after: tuple[str, ...]
    """Contracts whose failure, or whose own causes' failure, explains a failure of this one."""
    hosts: tuple[Host, ...]
    default: bool
    """False for a contract that runs only when selected."""
    shares_trials: bool
    """Whether it reads the rollouts that other contracts read, and so should run in their process."""


CONTRACTS: dict[str, Contract] = {}
"""Every contract, in the order in which they run."""

Check = TypeVar("Check", bound="Callable[[Subject], None]")


def contract(
    id: str,
    *,
    remedy: str,
    after: tuple[str, ...] = (),
    hosts: tuple[Host, ...] = ("verl-omni", "unirl"),
    default: bool = True,
) -> Callable[[Check], Check]:
    """Register a check. It returns if the contract holds, and raises `Violation` or `NotApplicable` otherwise."""

    def register(check: Check) -> Check:
        if id in CONTRACTS:
            raise ValueError(f"two contracts are named {id!r}")
        summary, _, why = (inspect.getdoc(check) or id).partition("\n")
        shares_trials = getattr(check, "shares_trials", False)
        CONTRACTS[id] = Contract(
            id, summary, " ".join(why.split()), remedy, check, after, hosts, default, shares_trials
        )
        return check

    return register
