"""Sizes, knobs and windows off the beaten track: each works all three ways, or is refused clearly."""

from __future__ import annotations

import dataclasses

import torch

from adapterkit.calls import compare
from adapterkit.contracts import replay, rollout, trajectory
from adapterkit.contracts.cases import GUIDED, SMALL, TALL, WIDE, Case
from adapterkit.contracts.definition import VERL_OMNI, NotApplicable, Violation, contract
from adapterkit.contracts.mismatches import forbid, rollout_against_stock
from adapterkit.contracts.properties import for_cases
from adapterkit.contracts.refusals import is_refusal
from adapterkit.contracts.trial import TOLERANCE, Trial

ALL_AGREE = ("replay-transition", "decoded-output", "request-isolation")
REFUSE = "Or raise a ValueError that says what is not supported."


def require_agreement(trial: Trial) -> None:
    for step in (
        trajectory.trajectory_shape,
        trajectory.output_size,
        trajectory.schedule,
        trajectory.window_alignment,
        rollout.rollout_parity,
        rollout.sde_step,
        replay.replay_parity,
        replay.replay_transition,
        rollout.decoded_output,
    ):
        step.check(trial)


@contract("sizes", remedy=f"Carry heights and widths along, and round as stock does. {REFUSE}", after=ALL_AGREE)
@for_cases(Case(size=WIDE), Case(image_size=TALL), Case(size=(56, 104), image_size=WIDE, steps=3), may_refuse=True)
def sizes(trial: Trial) -> None:
    """A target unlike the condition in shape, or off the patch grid, works or is refused clearly.

    Square sizes hide swapped axes, and sizes that follow the source or the model's maximum instead of the request.
    """
    require_agreement(trial)


@contract("condition-count", remedy=f"Encode and describe every image. {REFUSE}", after=ALL_AGREE)
@for_cases(Case(images=2), GUIDED.but(images=3), Case(images=2, mixed_images=True), may_refuse=True)
def condition_count(trial: Trial) -> None:
    """Two and three condition images, of one shape or several, work or are refused clearly.

    An adapter written for one image tends to drop the others, or their positions, in silence.
    """
    trial.subject.needs_images()
    trial.roll_out()  # a refusal passes
    if trial.case.images > trial.policy.model.recipe.max_images:
        raise Violation("the rollout accepts more images than the model takes", where=trial.subject.rollout_code)
    require_agreement(trial)


@contract("condition-resize", remedy=f"Give the VAE the stock pipeline's resized image. {REFUSE}", after=ALL_AGREE)
@for_cases(Case(image_size=(140, 140)), may_refuse=True)
def condition_resize(trial: Trial) -> None:
    """A condition image that needs resizing reaches the VAE as in the stock pipeline.

    Real images always need it. The text encoder is not compared here: token ids are expanded for the image as sent,
    so an adapter may rightly show it that one.
    """
    trial.subject.needs_images()
    for kind in ("latents", "positions"):
        found = [each for each in rollout_against_stock(trial) if "txt" not in each.difference.name]
        forbid(found, kind, "after resizing, the rollout's `{name}` is not stock's", trial.subject.rollout_code)
    replay.replay_parity.check(trial)


@contract(
    "knobs",
    remedy=f"Test a setting against None, not for truth, and give it one default on both sides. {REFUSE}",
    after=ALL_AGREE,
)
@for_cases(
    SMALL.but(true_cfg_scale=0.0, guidance_scale=0.0),
    SMALL.but(true_cfg_scale=0.5, guidance_scale=0.5),
    SMALL.but(negative_words=None),
    SMALL.but(shorter_text=8),
    may_refuse=True,
)
def knobs(trial: Trial) -> None:
    """Zero, omitted and small values of each knob mean the same to stock, rollout and replay.

    `value or default` turns a zero into the default, usually on one side only.
    """
    require_agreement(trial)


@contract(
    "long-prompt", remedy=f"Truncate only where the stock pipeline does, and as it does. {REFUSE}", after=ALL_AGREE
)
@for_cases(SMALL.but(long_prompt=True), SMALL.but(long_prompt=True, doubled_text=True), may_refuse=True)
def long_prompt(trial: Trial) -> None:
    """A prompt of most of `max_sequence_length` reaches both sides as in the stock pipeline.

    Short test prompts never meet a fixed cut, or an encoder's own limit. Where the recipe leaves room for image tokens
    in the embeddings, twice its `max_sequence_length` is tried too.
    """
    room = trial.policy.model.recipe.max_prompt_embed_length or 0
    if trial.case.doubled_text and trial.sampling.max_sequence_length > room:
        raise NotApplicable("the recipe leaves no room for such a prompt")
    try:
        trial.roll_out()
    except Exception as error:
        if not is_refusal(error, trial.subject):
            trial.subject.stock.require_runs(trial)
        raise
    rollout.rollout_parity.check(trial)
    replay.replay_parity.check(trial)


@contract(
    "negative-prompt",
    remedy=f"Without a negative prompt, use the model's own empty one on both sides. {REFUSE}",
    after=ALL_AGREE,
)
@for_cases(GUIDED.but(negative_words=None), may_refuse=True)
def negative_prompt(trial: Trial) -> None:
    """CFG without a negative prompt does what the stock pipeline does, or is refused clearly.

    Models differ in what stands for "no negative prompt", and both sides would agree on the wrong one.
    """
    with_default = trial.subject.trial(trial.case.but(negative_words=0))
    is_default = compare("latents", with_default.rollout.latents, trial.rollout.latents, TOLERANCE) is None
    if is_default:
        replay.replay_parity.check(trial)
    else:
        require_agreement(trial)


@contract(
    "cfg-inputs",
    remedy="Raise ValueError when the config asks for CFG and the micro-batch has no negative embeddings.",
    after=ALL_AGREE,
    hosts=VERL_OMNI,
)
@for_cases(Case(guidance_scale=0.0), may_refuse=True)
def cfg_inputs(trial: Trial) -> None:
    """Training that is asked for CFG does not quietly go without it.

    Training reads its own copy of the settings, and a reference model may use another scale than sampling did.
    """
    scales = {"true_cfg_scale": GUIDED.true_cfg_scale, "guidance_scale": GUIDED.guidance_scale}
    guided = trial.subject.acceptance.trial(trial.case.but(**scales))
    if len(guided.evaluations_at(0, 0)) == len(trial.evaluations_at(0, 0)):
        raise NotApplicable("the rollout runs the same branches with CFG on and off")
    unguided = trial.replays[0]
    try:
        with torch.no_grad():
            mean = trial.policy.replay(dataclasses.replace(trial.rollout, sampling=guided.sampling), 0).mean
    except Exception as error:
        if not is_refusal(error, trial.subject):
            message = "without negative embeddings, CFG in training fails with an error that does not say so"
            raise Violation(message, f"{type(error).__name__}: {error}") from error
        return
    if torch.equal(mean, unguided.transition.mean):
        where = trial.subject.training_code("forward_and_sample_previous_step")
        raise Violation("without negative embeddings, training ignores the CFG scale", where=where)


@contract("window-edges", remedy=f"Check the window against the schedule before sampling. {REFUSE}", after=ALL_AGREE)
@for_cases(
    Case(steps=1),
    Case(window=(0, 0, 1)),
    Case(window=(2, 0, 2)),
    *(Case(size=(32, 32), steps=6, window=(2, None, None), seed=seed) for seed in (0, 1)),
    may_refuse=True,
)
def window_edges(trial: Trial) -> None:
    """One step, an empty window, a window that ends the schedule and an unset range work or are refused clearly.

    They end in a stack of no tensors, a division by sigma 0, or a run that trains on nothing.
    """
    if trial.sampling.sde_window_size == 0 and not trial.rollout.timesteps.numel():
        return
    trajectory.trajectory_shape.check(trial)
    trajectory.window_alignment.check(trial)
    replay.replay_parity.check(trial)
