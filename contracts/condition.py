"""Training rebuilds the condition that the rollout used."""

from __future__ import annotations

from typing import Any

import torch

from adapterkit.calls import compare, evaluations
from adapterkit.contracts.cases import Case
from adapterkit.contracts.definition import VERL_OMNI, NotApplicable, Violation, contract
from adapterkit.contracts.mismatches import forbid, replay_against_rollout, rollout_against_stock
from adapterkit.contracts.properties import for_cases, require_same
from adapterkit.contracts.refusals import is_deliberate, is_refusal
from adapterkit.contracts.trial import TOLERANCE, Trial
from adapterkit.contracts.wire import arguments_of, replay_without

TRAJECTORY_AND_TEXT = ("all_", "prompt_embeds", "negative_prompt_embeds")


@contract(
    "condition-required",
    remedy="Raise ValueError in the rollout when the request has no image, and return None from prepare_condition when "
    "the micro-batch has no condition.",
    after=("replay-runs", "i2i-base"),
    hosts=VERL_OMNI,
)
@for_cases(Case())
def condition_required(trial: Trial) -> None:
    """A missing condition image is a clear error, on both sides.

    Otherwise a dataset without images trains a text-to-image model, or fails deep inside an encoder.
    """
    from adapterkit.hosts.verl_omni import server

    subject = trial.subject
    subject.needs_images()
    trial.replay()  # what fails below then fails for the missing condition
    condition = _condition_fields(trial)
    try:
        subject.verl.engine.generate([server.engine_request({**arguments_of(trial), "image_data": None})])
    except Exception as error:
        if not is_refusal(error, subject):
            message = "a request without an image fails with an error that does not say so"
            raise Violation(message, f"{type(error).__name__}: {error}") from error
    else:
        raise Violation("the rollout accepts a request without a condition image", where=subject.rollout_code)
    try:
        replay_without(trial, *condition)
    except Exception as error:
        # The host's dispatcher raises when `prepare_condition` returns None.
        if not is_deliberate(error):
            message = "a micro-batch without a condition fails with an error that does not say so"
            raise Violation(message, f"{type(error).__name__}: {error}") from error
    else:
        where = subject.training_code("prepare_condition")
        raise Violation("training accepts a micro-batch without a condition", where=where)


def _condition_fields(trial: Trial) -> list[str]:
    """What the rollout returns of the image: the fields that change with its pixels."""
    fields = trial.rollout.payload.fields
    others = trial.subject.trial(trial.case.but(vary="image")).rollout.payload.fields
    extras = [key for key in fields if not key.startswith(TRAJECTORY_AND_TEXT)]
    return [key for key in extras if compare(key, fields[key], others.get(key), 0)] or extras


@contract(
    "condition-keys",
    remedy="Read each field under the name that the rollout gives it in `rl`.",
    after=("trajectory-shape", "i2i-base", "reserved-keys"),
    hosts=VERL_OMNI,
)
@for_cases(Case())
def condition_keys(trial: Trial) -> None:
    """`prepare_condition` finds its condition among the keys that the rollout really returns.

    A test that builds its own micro-batch uses training's names, and so passes whatever the rollout calls them.
    """
    trial.subject.needs_images()
    data = trial.subject.verl.micro_batch(trial.rollout).data
    prepare = trial.subject.verl.training_adapter.prepare_condition
    returned = f"the rollout returns {', '.join(sorted(trial.rollout.payload.fields))}"
    try:
        condition = prepare(data, data["all_latents"], 0)
    except KeyError as error:
        raise Violation("prepare_condition reads a key that the rollout does not return", returned) from error
    if not isinstance(condition, dict) or not any(isinstance(value, torch.Tensor) for value in condition.values()):
        raise Violation("prepare_condition finds no condition in the rollout's output", returned, prepare)


@contract(
    "replay-runs",
    remedy="Mend the line that the traceback names. Return (log_prob, prev_sample_mean, std_dev_t, sqrt_dt).",
    after=("schedule", "condition-keys", "condition-crop", "conditions-round-trip", "replay-means"),
)
@for_cases()
def replay_runs(trial: Trial) -> None:
    """Training accepts every rollout, and scores each sample with one finite number.

    The first real micro-batch, with its padding and its non-tensor fields, arrives only after a whole rollout phase.
    """
    where = trial.subject.training_code("forward_and_sample_previous_step")
    for replayed in trial.replays:
        score, mean = replayed.transition.log_prob, replayed.transition.mean
        if score.shape != (len(trial.rows),) or mean.shape != trial.rollout.latents[:, 0].shape:
            evidence = f"log_prob {tuple(score.shape)}, mean {tuple(mean.shape)}"
            raise Violation("replay does not return one score and one mean for each sample", evidence, where)
        if not score.isfinite().all():
            raise Violation("replay returns a log-probability that is NaN or infinite", where=where)


@contract(
    "condition-injection",
    remedy="Put the condition into the model's inputs exactly as the rollout does, without changing the micro-batch.",
    after=("replay-runs", "condition-latents"),
)
@for_cases()
def condition_injection(trial: Trial) -> None:
    """Injection gives the transformer the same target and condition, in the same order, as in the rollout.

    With the condition zeroed, a log-probability moves by less than healthy bf16 noise, so no ratio shows it.
    """
    trial.subject.needs_images()
    everywhere = [mismatch for mismatch in replay_against_rollout(trial) if mismatch.every_branch]
    message = "replay's `{name}` is not the rollout's target and condition"
    forbid(everywhere, "latents", message, trial.subject.training_code("inject_condition"))


@contract(
    "cfg-condition",
    remedy="Give negative_model_inputs the same condition as model_inputs.",
    after=("condition-injection",),
)
@for_cases()
def cfg_condition(trial: Trial) -> None:
    """Both CFG branches get, in training, the condition that the stock pipeline gives them.

    Guidance would otherwise push away from the image as well as from the negative prompt.
    """
    trial.subject.needs_images()
    message = "in one CFG branch, replay's `{name}` lacks the rollout's condition"
    forbid(replay_against_rollout(trial), "latents", message, trial.subject.training_code("inject_condition"))


@contract(
    "position-metadata",
    remedy="Return the stock pipeline's shapes or position ids from the rollout, and pass them to both CFG branches. "
    "Do not infer a grid from a token count.",
    after=("replay-runs", "window-alignment", "condition-latents"),
)
@for_cases()
def position_metadata(trial: Trial) -> None:
    """On both sides, spatial metadata covers the target and each condition with their real heights and widths.

    Wrong positions keep every shape valid, and often show only at sizes that are not square.
    """
    subject = trial.subject
    forbid(rollout_against_stock(trial), "positions", "the rollout's `{name}` is not stock's", subject.rollout_code)
    where = subject.training_code("prepare_model_inputs")
    forbid(replay_against_rollout(trial), "positions", "replay's `{name}` is not the rollout's", where)


def condition_tokens(trial: Trial) -> torch.Tensor:
    """Which tokens of the stock transformer's input belong to the condition, where it is appended as tokens."""
    trial.subject.needs_images()
    step = trial.references[0].steps[trial.first_step(0)]
    tokens = evaluations(step.calls)[0].latent_input
    if tokens.ndim != 2 or tokens.shape == step.latent.shape or tokens.shape[1] != step.latent.shape[1]:
        raise NotApplicable("the model does not take its condition as extra tokens")
    return ~(tokens[:, None] == step.latent).all(-1).any(-1)


@contract(
    "condition-crop",
    remedy="Call the transformer through `cls.forward`, or keep only the target's tokens of its output.",
    after=("window-alignment", "condition-keys"),
)
@for_cases(Case(size=(48, 48)), Case(true_cfg_scale=3.0, guidance_scale=2.5))
def condition_crop(trial: Trial) -> None:
    """Training uses the prediction for the target's tokens, and none of that for the condition's.

    Where target and condition have equal sizes, keeping the wrong half raises nothing.
    """
    is_condition, where = condition_tokens(trial), trial.subject.training_code("forward_and_sample_previous_step")
    predicted: list[int] = []

    def spoil_condition(_: torch.nn.Module, inputs: Any, result: Any) -> None:
        predicted.append(result[0].shape[1])
        if predicted[-1] == len(is_condition):
            result[0][:, is_condition] += 1

    with torch.no_grad():
        try:
            with trial.policy.module.register_forward_hook(spoil_condition):
                spoilt = trial.policy.replay(trial.rollout, 0).mean
        except Exception as error:
            if is_refusal(error, trial.subject):
                raise
            if predicted and all(f"({count})" in str(error) for count in (predicted[-1], (~is_condition).sum().item())):
                raise Violation("the prediction is not cropped to the target", str(error), where) from error
            raise NotApplicable(f"replay fails for another reason, which `replay-runs` reports: {error}") from error
    if any(mismatch.kind == "latents" for mismatch in replay_against_rollout(trial)):
        raise NotApplicable("replay does not lay its tokens out as the rollout does")
    difference = compare("mean", trial.replays[0].transition.mean, spoilt, TOLERANCE)
    require_same(difference, "training uses the prediction for condition tokens", where)
