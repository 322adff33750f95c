"""Pair each evaluation on one side with its counterpart on the other, and sort what differs by its kind."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Literal

from adapterkit.calls import Difference, Evaluation, argument_differences, closest, compare, evaluations
from adapterkit.contracts.definition import Violation
from adapterkit.contracts.trial import TOLERANCE, Trial, holds

Kind = Literal["latents", "text", "positions", "other", "branch", "output"]
TEXT_WORDS = ("encoder", "pooled", "prompt", "text", "cap_")


@dataclass(frozen=True)
class Mismatch:
    kind: Kind
    place: str
    difference: Difference
    every_branch: bool

    def __str__(self) -> str:
        return f"{self.place}\n{self.difference}"


def kind_of(name: str, evaluation: Evaluation) -> Kind:
    """Only the headline hangs on this guess from the name: any differing argument fails some contract."""
    name = name.partition("[")[0]
    if name == evaluation.latent_name or "image" in name:
        return "latents"
    if name.endswith(("_ids", "_shapes")):
        return "positions"
    return "text" if any(word in name for word in TEXT_WORDS) else "other"


def _partners(expected: Sequence[Evaluation], actual: Sequence[Evaluation]) -> list[Evaluation]:
    """The closest of `actual` for each branch. One that equals a branch is no stand-in for another."""
    nearest = [closest(each, actual, TOLERANCE) for each in expected]
    equal = [not argument_differences(*pair, TOLERANCE) for pair in zip(expected, nearest, strict=True)]
    free = [each for each in actual if not any(each is taken for taken in compress(nearest, equal))] or actual
    triples = zip(expected, nearest, equal, strict=True)
    return [partner if is_equal else closest(each, free, TOLERANCE) for each, partner, is_equal in triples]


def mismatches(expected: Sequence[Evaluation], actual: Sequence[Evaluation], place: str) -> list[Mismatch]:
    """`expected` holds the CFG branches of one sample at one step. Spare evaluations in `actual` do no harm."""
    if not actual:
        return [Mismatch("branch", place, Difference("transformer", "never called"), True)]
    partners = _partners(expected, actual)
    differences = [argument_differences(*pair, TOLERANCE) for pair in zip(expected, partners, strict=True)]
    if len(actual) < len(expected) and any(differences):
        missing = Difference("CFG", f"expected {len(expected)} branches, got {len(actual)}")
        return [Mismatch("branch", place, missing, True)]
    found = []
    for index, (evaluation, partner) in enumerate(zip(expected, partners, strict=True)):
        branch = f"{place}, CFG branch {index + 1} of {len(expected)}" if len(expected) > 1 else place
        for difference in differences[index]:
            kind = kind_of(difference.name, evaluation)
            everywhere = all(any(kind_of(d.name, evaluation) == kind for d in each) for each in differences)
            found.append(Mismatch(kind, branch, difference, everywhere))
        if not differences[index] and (output := compare("output", evaluation.output, partner.output, TOLERANCE)):
            found.append(Mismatch("output", branch, output, True))
    return found


def _stock_branches(trial: Trial, sample: int, column: int) -> list[Evaluation]:
    return evaluations(trial.references[sample].steps[trial.first_step(sample) + column].calls)


def _replayed_branches(trial: Trial, sample: int, column: int) -> list[Evaluation]:
    """Replay's evaluations of one sample or, if some of them lack its latent, of the whole batch."""
    batch = trial.replays[column].evaluations
    own = [each for each in batch if holds(each, trial.rollout.latents[sample, column])]
    return own if len(own) * len(trial.rows) == len(batch) else batch


def used_branches(trial: Trial, sample: int, column: int) -> list[Evaluation]:
    """The rollout's evaluations that replay must repeat: not a branch that it ran although CFG was off."""
    branches = trial.evaluations_at(sample, column)
    if len(branches) * len(trial.rows) <= len(trial.replays[column].evaluations):
        return branches
    stock = _stock_branches(trial, sample, column)
    if len(stock) >= len(branches) or not trial.replays[column].evaluations:
        return branches
    return _partners(_replayed_branches(trial, sample, column)[: len(stock)], branches)


def _remembered(find: Callable[[Trial], list[Mismatch]]) -> Callable[[Trial], list[Mismatch]]:
    found: weakref.WeakKeyDictionary[Trial, list[Mismatch]] = weakref.WeakKeyDictionary()
    return lambda trial: found[trial] if trial in found else found.setdefault(trial, find(trial))


@_remembered
def rollout_against_stock(trial: Trial) -> list[Mismatch]:
    found = []
    for sample, column in trial.stored_steps():
        place = f"sample {sample}, step {trial.first_step(sample) + column}"
        found += mismatches(_stock_branches(trial, sample, column), trial.evaluations_at(sample, column), place)
    return found


@_remembered
def replay_against_rollout(trial: Trial) -> list[Mismatch]:
    found = []
    for sample, column in trial.stored_steps():
        place = f"sample {sample}, column {column} of the window"
        found += mismatches(used_branches(trial, sample, column), _replayed_branches(trial, sample, column), place)
    return found


def forbid(found: Sequence[Mismatch], kind: Kind, message: str, where: Callable[..., object] | type | None) -> None:
    for mismatch in found:
        if mismatch.kind == kind:
            name = mismatch.difference.name.partition("[")[0]
            raise Violation(message.format(name=name), str(mismatch), where)
