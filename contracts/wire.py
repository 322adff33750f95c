"""What travels from the dataset to the rollout, and from the rollout to training."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from adapterkit.calls import compare, evaluations, record_calls, unmatched
from adapterkit.contracts.cases import GUIDED, Case
from adapterkit.contracts.definition import VERL_OMNI, Violation, contract
from adapterkit.contracts.properties import for_cases
from adapterkit.contracts.trial import TOLERANCE, Trial

if TYPE_CHECKING:
    pass

RESERVED = {
    "image_latents": "the FLOPs counter takes it for the denoised latent: return `condition_image_latents`",
    "latents_clean": "the FLOPs counter takes it for the denoised latent",
    "sp_size": "the training engine sets it, and the rollout cannot know it",
}
OVERWRITTEN = {"attention_mask": "the agent loop replaces it with the mask of the padded token ids"}
"""Harmless unless training reads them."""
LAYOUTS: dict[str, Callable[[list[Any]], dict[str, Any]]] = {
    "images": lambda images: {"images": images},
    "image": lambda images: {"image": images[0]},
    "multi_modal_data.image": lambda images: {"multi_modal_data": {"image": images[0]}},
    "extra_args.multi_modal_data.image": lambda images: {"extra_args": {"multi_modal_data": {"image": images}}},
    "additional_information.condition_images": lambda images: {"additional_information": {"condition_images": images}},
}


def arguments_of(trial: Trial, sample: int = 0) -> dict[str, Any]:
    """What the agent loop sends to the server for one of the trial's rows."""
    policy = trial.subject.verl
    return policy.agent.request(trial.rows[sample], policy.sampling_params(trial.sampling, trial.case.seeds[sample]))


@contract(
    "condition-delivery",
    remedy="For a checkpoint with a processor, write processor/config.json in prepare_processor_files. For one "
    "without, register an agent loop that sends the dataset's images.",
    after=("loads",),
    hosts=VERL_OMNI,
)
@for_cases(Case(prompt_words=(3, 3)))
def condition_delivery(trial: Trial) -> None:
    """The agent loop delivers each row's own condition image to the rollout, in a form that it can use.

    The stock loop finds images only through `<checkpoint>/processor`. Tests that build requests by hand miss that.
    """
    trial.subject.needs_images()
    policy = trial.subject.verl
    # The stock loop's dataset class drops an alpha channel. A package's own loop reads the files itself.
    mode = "RGBA" if policy.adapters.agent_loop else "RGB"
    rows = [dataclasses.replace(row, images=tuple(each.convert(mode) for each in row.images)) for row in trial.rows]
    requests = policy.agent.requests([(row, policy.sampling_params(trial.sampling, 0)) for row in rows])
    sent = [request.get("image_data") or [] for request in requests]
    for row, images in zip(rows, sent, strict=True):
        if len(images) != len(row.images):
            raise Violation(f"the agent loop sends {len(images)} images for a row that has {len(row.images)}")
    if len(rows) > 1 and all(images == sent[0] for images in sent):
        raise Violation("rows that run at once get the same image")
    if any(getattr(image, "mode", "RGB") != "RGB" for image in sent[0]):
        trial.roll_out()  # only then is a failure below the alpha channel's
        try:
            policy.roll_out(rows[:1], [0], trial.sampling)
        except Exception as error:
            raise Violation("an image with an alpha channel is sent on as it is, and fails", str(error)) from error


@contract(
    "rollout-output",
    remedy="Return rollout_output(...) or with_rollout_data(...), give every field a batch axis, and wrap the "
    "post-process function with wrap_rollout_postprocessor.",
    after=("loads", "condition-delivery", "shared-module", "latent-shape"),
)
@for_cases()
def rollout_output(trial: Trial) -> None:
    """The rollout runs, and its output reaches training through the installed engine.

    The engine post-processes the output, the server keeps only some of its fields, and the agent loop pads and joins
    them. `custom_output`, and any metadata outside the `prompt_embeddings` and `rl` groups, is lost on the way.
    """
    rollout = trial.rollout
    if not trial.rollout_evaluations:
        raise Violation("the rollout never calls its transformer", where=trial.subject.rollout_code)
    if rollout.log_probs is None:
        raise Violation("the rollout returns no log-probabilities although they were asked for")


@contract(
    "reserved-keys",
    remedy="Rename the field on both sides, or leave it out.",
    after=("rollout-output",),
    hosts=VERL_OMNI,
)
@for_cases(Case())
def reserved_keys(trial: Trial) -> None:
    """The rollout returns neither `image_latents` nor `sp_size`, nor an `attention_mask` that training reads.

    Other parts of the trainer own those names, and read or overwrite them without a word.
    """
    for key, reason in (RESERVED | OVERWRITTEN).items():
        if key in trial.rollout.payload.fields and (key in RESERVED or _training_reads(trial, key)):
            raise Violation(f"the rollout returns `{key}`", reason, trial.subject.rollout_code)


@contract(
    "batch-axis",
    remedy="Return the field as `value[None]` or `[value]`, and take that axis off again in training.",
    after=("rollout-output",),
    hosts=VERL_OMNI,
)
@for_cases(GUIDED)
def batch_axis(trial: Trial) -> None:
    """Every field that training reads has a leading batch axis.

    The server keeps element 0 of each tensor, list and tuple, so it cuts any other field short without a word.
    """
    from adapterkit.hosts.verl_omni import server

    [output] = trial.subject.verl.engine.generate([server.engine_request(arguments_of(trial))])
    fields = {**server.returned_fields(output), "trajectory_log_probs": output.trajectory_log_probs}
    for key, value in fields.items():
        is_cut = (isinstance(value, list | tuple) or getattr(value, "shape", ()) != ()) and len(value) > 1
        if is_cut and (key == "trajectory_log_probs" or _training_reads(trial, key)):
            shape = tuple(getattr(value, "shape", (len(value),)))
            raise Violation(f"the server cuts `{key}` to its first element", f"one sample's has shape {shape}")


def replay_without(trial: Trial, *keys: str) -> torch.Tensor:
    payload = trial.rollout.payload
    remaining = type(payload)({key: value for key, value in payload.fields.items() if key not in keys})
    with torch.no_grad():
        return trial.policy.replay(dataclasses.replace(trial.rollout, payload=remaining), 0).mean


def _training_reads(trial: Trial, key: str) -> bool:
    try:
        return compare(key, replay_without(trial), replay_without(trial, key), 0) is not None
    except Exception:
        return True


@contract(
    "request-layouts",
    remedy="Read the images with ImageGenerationRequest.from_request_payload.",
    after=("rollout-output",),
    hosts=VERL_OMNI,
)
@for_cases(Case())
def request_layouts(trial: Trial) -> None:
    """The rollout finds the condition image in every request layout that VeRL-Omni's parser accepts.

    Where the image sits in a request depends on the server's and the engine's version.
    """
    trial.subject.needs_images()
    for name in LAYOUTS:
        # An adapter may tidy the request before the engine's pre-processing or after it.
        problem = _layout_problem(trial, name, moved_first=False)
        if problem and _layout_problem(trial, name, moved_first=True):
            raise Violation(f"an image sent as `{name}` is not used", problem, trial.subject.rollout_code)


def _layout_problem(trial: Trial, layout: str, moved_first: bool) -> str | None:
    from adapterkit.hosts.verl_omni import server

    def moved(request: Any) -> Any:
        kept = {key: value for key, value in request.prompt.items() if key not in ("multi_modal_data", "extra_args")}
        for key, value in LAYOUTS[layout](list(trial.rows[0].images)).items():
            kept[key] = {**kept.get(key, {}), **value} if isinstance(value, dict) else value
        request.prompt = kept
        return request

    engine, request = trial.subject.verl.engine, server.engine_request(arguments_of(trial))
    expected = trial.rollout_evaluations
    try:
        with record_calls(trial.policy.rollout_module) as calls:
            engine.execute([engine.prepare(moved(request)) if moved_first else moved(engine.prepare(request))])
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    differences = unmatched(expected, evaluations(calls)[:1], TOLERANCE) if calls else ["the transformer never ran"]
    return str(differences[0]) if differences else None
