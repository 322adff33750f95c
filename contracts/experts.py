"""Checkpoints that share the denoising between two transformers."""

from __future__ import annotations

import dataclasses
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from adapterkit.contracts import replay, rollout
from adapterkit.contracts.cases import SMALL
from adapterkit.contracts.definition import VERL_OMNI, NotApplicable, Violation, contract
from adapterkit.contracts.properties import for_cases
from adapterkit.contracts.refusals import is_refusal, note_refusal
from adapterkit.contracts.trial import Trial
from adapterkit.reference_models.twins.checkpoint import INDEX
from adapterkit.reference_models.twins.configs import read_config, write_json

FIRST, SECOND = "transformer", "transformer_2"
BOUNDARY = 0.875
"""The sigma below which Wan 2.2 hands over to its second expert."""


@contract(
    "two-experts",
    remedy="Replay each step with the expert that took it, or raise ValueError when the checkpoint has a "
    "`transformer_2`.",
    after=("replay-transition",),
    hosts=VERL_OMNI,
)
@for_cases(SMALL.but(steps=5), shrinks=False)
def two_experts(trial: Trial) -> None:
    """On a checkpoint with a second expert, each step is sampled and scored by the right one, or the package refuses.

    One architecture name covers both kinds of checkpoint, and the host loads only `transformer` for training.
    """
    from adapterkit.contracts.subject import Subject
    from adapterkit.reference_models.twins.stock import call_parameters

    subject = trial.subject
    if SECOND not in call_parameters(type(subject.stock.pipeline), "__init__"):
        raise NotApplicable("the pipeline takes no second expert")
    trial.replay()
    package = dataclasses.replace(subject.setup.package, model=str(_with_second_expert(trial)))
    experts = Subject(dataclasses.replace(subject.setup, package=package))
    try:
        rollout.sde_step.check(experts.trial(trial.case))
        replay.replay_transition.check(experts.trial(trial.case))
    except Violation as violation:
        raise Violation(f"with two experts, {violation.message}", violation.evidence, violation.where) from None
    except Exception as error:
        if not is_refusal(error, experts):
            raise
        note_refusal(subject, "a checkpoint with two experts", error)


def _with_second_expert(trial: Trial) -> Path:
    """A copy of the checkpoint. Its second expert has the first one's weights, each in reverse order."""
    from adapterkit.hosts.model import scratch_copy

    copy = scratch_copy(trial.policy.model.path, trial.subject.setup.workdir)
    if (copy / SECOND).exists():
        return copy
    shutil.copytree(copy / FIRST, copy / SECOND, ignore=shutil.ignore_patterns("*.safetensors"))
    for file in (copy / FIRST).glob("*.safetensors"):
        weights = {name: weight.flatten().flip(0).view_as(weight) for name, weight in load_file(file).items()}
        save_file(weights, copy / SECOND / file.name)
    index = read_config(copy / INDEX)
    write_json(copy / INDEX, index | {SECOND: index[FIRST], "boundary_ratio": BOUNDARY})
    return copy
