"""The one contract that spans packages. Each worker reports its package's keys, and the parent compares them."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import TYPE_CHECKING

from adapterkit.contracts import NotApplicable, contract

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject

ID = "unique-key"
Key = tuple[str, str]


@contract(
    ID,
    hosts=("verl-omni",),
    remedy="Register each package under an architecture or algorithm of its own, or remove the copy.",
)
def has_keys(subject: Subject) -> None:
    """No other package of the run registers the same architecture and algorithm.

    The registries keep whichever class was imported last, so training may use another package than the one you meant.
    """
    if not subject.keys:
        raise NotApplicable("the package registers no adapter")


def rivals(name: str, keys: Mapping[str, Set[Key]]) -> dict[str, Key]:
    """The other packages that register one of this package's keys, each with such a key."""
    shared = {other: theirs & keys[name] for other, theirs in keys.items() if other != name}
    return {other: min(common) for other, common in shared.items() if common}
