"""Conditions reach training as the rollout used them, however the Part is cut and joined on the way."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING
from unittest.mock import patch

from adapterkit.calls import compare
from adapterkit.contracts.definition import Violation, contract
from adapterkit.contracts.properties import require_same
from adapterkit.contracts.trial import TOLERANCE
from adapterkit.contracts.unirl import UNIRL
from adapterkit.contracts.unirl.probes import batch_difference, probe_of, require_error

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject


@contract(
    "conditions-round-trip",
    remedy="Write every field in `to_dict`, and read it in `from_dict`.",
    after=("rollout-output",),
    hosts=UNIRL,
)
def conditions_round_trip(subject: Subject) -> None:
    """`from_dict` rebuilds the conditions that the stage sampled with.

    Replay sees only what survives. A lost negative prompt turns CFG off in training, and raises nothing.
    """
    probe = probe_of(subject)
    runtime = probe.runtime
    method = "autoregress" if runtime.classes.autoregressive else "diffuse"
    with patch.object(runtime.stage, method, wraps=getattr(runtime.stage, method)) as sampled:
        part = probe.part()
    if not sampled.called:
        raise Violation(f"`generate` does not sample through the stage's `{method}`", where=runtime.pipeline.generate)
    used = sampled.call_args.args[0] if sampled.call_args.args else sampled.call_args.kwargs["conditions"]
    kind = runtime.classes.conditions
    difference = batch_difference("conditions", used, runtime.conditions(part), 0)
    require_same(difference, "the conditions change on their way through `to_dict` and `from_dict`", kind)


@contract(
    "condition-slots",
    remedy="In `from_dict`, raise TypeError for a required slot that is absent and for any slot of another type.",
    after=("rollout-output",),
    hosts=UNIRL,
)
def condition_slots(subject: Subject) -> None:
    """`from_dict` refuses a missing or mistyped slot.

    External engines fill the slots themselves, and one that is read as None fails later or not at all.
    """
    probe = probe_of(subject)
    part, kind = probe.part(), probe.runtime.classes.conditions
    read_empty = partial(kind.from_dict, {})
    require_error(read_empty, "`from_dict` accepts a dictionary with no slot", kind.from_dict, missing=part.conditions)
    for slot in part.conditions:
        read_mistyped = partial(kind.from_dict, {**part.conditions, slot: "text"})
        require_error(read_mistyped, f"`from_dict` accepts a string in the slot `{slot}`", kind.from_dict)


@contract(
    "slice-and-join",
    remedy="Declare each per-row field with `concat_field`, and let a condition of varying length pad in `concat`.",
    after=("conditions-round-trip", "initial-noise", "generate-frontier", "replay-parity", "ar-reference"),
    hosts=UNIRL,
)
def slice_and_join(subject: Subject) -> None:
    """Slicing, reordering and joining a Part, and rolling out in chunks, change no row.

    A field marked as shared keeps the whole batch in each slice, and the first chunk's value in a joined Part.
    """
    probe = probe_of(subject)
    part, kind = probe.part(), probe.runtime.classes.conditions
    rows = [part.slice(row, row + 1) for row in range(2)]
    typed = probe.runtime.conditions(part)
    for row, alone in enumerate(rows):
        difference = batch_difference("conditions", probe.runtime.conditions(alone), typed.slice(row, row + 1), 0)
        require_same(difference, "the typed conditions do not slice as the Part does", kind)
    chunked = probe.generate(probe.request(), forward_batch_size=1).parts[-1]
    for how, each in {
        "a slice": rows[1],
        "joined slices": type(part).concat(rows[::-1]),
        "joined chunks": chunked,
    }.items():
        require_same(probe.replay_gap(each), f"replay of {how} is not the rollout", kind)
    whole, in_chunks = (probe.generate(probe.request(**probe.deterministic), size).parts[-1] for size in (None, 1))
    difference = compare("the result", probe.outcome(whole), probe.outcome(in_chunks), TOLERANCE)
    require_same(difference, "a row's rollout depends on its batch", probe.runtime.pipeline.generate)
