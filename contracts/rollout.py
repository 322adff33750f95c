"""The rollout is the stock pipeline, with noise added inside the window."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from adapterkit.calls import compare, evaluations
from adapterkit.contracts.cases import SMALL
from adapterkit.contracts.definition import VERL_OMNI, NotApplicable, Violation, contract
from adapterkit.contracts.mismatches import forbid, mismatches, rollout_against_stock
from adapterkit.contracts.properties import for_cases, require_same
from adapterkit.contracts.reference import in_layout
from adapterkit.contracts.trial import LOG_PROB_TOLERANCE, TOLERANCE, Trial

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject

PIXEL_TOLERANCE = 2
"""Levels of 255: each side rounds once."""
STANDARD_ERRORS = 6
NOISE_FREE = SMALL.but(
    true_cfg_scale=9.0, guidance_scale=7.5, steps=4, window=(3, 0, 3), noise_level=0.0, logprobs=False
)


@contract(
    "engine-parity",
    remedy="Make your port call the transformer as the diffusers pipeline does, on the same sigmas.",
    after=("window-alignment",),
    hosts=VERL_OMNI,
)
def engine_parity(subject: Subject) -> None:
    """The vLLM-Omni port that the package follows agrees with diffusers.

    Rollout and training agree even if it does not, but they tune a model that diffusers will run on other inputs. The
    other contracts then take the port for their reference. A port of your own fails here. For one that vLLM-Omni ships,
    which is not yours to mend, this contract is skipped with the difference as its reason.
    """
    difference = subject.stock.engine_departure or subject.stock.schedule_departure(subject.stock.probe)
    if not difference:
        return
    port = subject.verl.port
    if port.__module__.startswith("vllm_omni."):
        raise NotApplicable(f"stock vLLM-Omni itself differs from diffusers, and is the reference here; {difference}")
    raise Violation(f"the port {port.__name__} differs from the diffusers pipeline", str(difference), port)


@contract(
    "prompt-embeddings",
    remedy="Encode as the stock `encode_prompt` does: the same template, layer, crop and padding, with the condition "
    "image shown to the encoder in both branches.",
    after=("window-alignment", "engine-parity", "token-ids", "prompt-template", "empty-negative"),
)
@for_cases()
def prompt_embeddings(trial: Trial) -> None:
    """The transformer gets the stock pipeline's prompt and negative embeddings.

    Training replays whatever the rollout encoded, so the ratio stays at 1 while the model learns from another prompt.
    """
    message = "the rollout's `{name}` is not the stock pipeline's"
    forbid(rollout_against_stock(trial), "text", message, trial.subject.rollout_code)


@contract(
    "condition-latents",
    remedy="Resize, encode, normalise and place the condition image with the stock pipeline's own helpers.",
    after=("window-alignment",),
)
@for_cases()
def condition_latents(trial: Trial) -> None:
    """In each CFG branch, the rollout gives the transformer the condition that the stock pipeline gives it.

    A wrong or missing condition barely moves a log-probability, and replay repeats it faithfully.
    """
    trial.subject.needs_images()
    message = "the rollout's condition, in `{name}`, is not the stock pipeline's"
    forbid(rollout_against_stock(trial), "latents", message, trial.subject.rollout_code)


@contract(
    "rollout-parity",
    remedy="Call the transformer with the stock pipeline's arguments, once for each CFG branch.",
    after=("prompt-embeddings", "condition-latents", "position-metadata"),
)
@for_cases()
def rollout_parity(trial: Trial) -> None:
    """Each of the rollout's transformer calls has the stock pipeline's arguments and result.

    Otherwise training tunes a sampler that nobody will deploy, even where both sides agree.
    """
    found, where = rollout_against_stock(trial), trial.subject.rollout_code
    forbid(found, "branch", "the rollout leaves out a CFG branch that the stock pipeline runs", where)
    for kind in ("other", "latents", "text", "positions"):
        forbid(found, kind, "the rollout's `{name}` is not the stock pipeline's", where)
    forbid(found, "output", "on equal inputs, the rollout's transformer and the stock one give other outputs", where)


@contract(
    "noise-free",
    remedy="Keep the stock sign, crop and CFG rule. Treat `noise_level=0` as a value, and return the trajectory also "
    "when `logprobs` is off.",
    after=("rollout-parity",),
)
@for_cases(SMALL.but(noise_level=0.0, logprobs=False), NOISE_FREE)
def noise_free(trial: Trial) -> None:
    """Validation, with no noise and no log-probabilities, lands on the stock pipeline's latents.

    This shows the rollout's sign, crop and CFG rule far more sharply than a log-probability does.
    """
    for sample, column in trial.stored_steps():
        expected = trial.expected(sample, column).mean
        landed = in_layout(trial.rollout.latents[sample, column + 1], expected)
        difference = compare(f"latent after column {column}", expected, landed, TOLERANCE)
        is_guided = len(trial.evaluations_at(sample, column)) > 1
        suspects = "its CFG rule or scale" if is_guided else "its sign, its crop or a `noise_level or ...`"
        require_same(
            difference,
            f"without noise, the rollout leaves the stock trajectory: suspect {suspects}",
            trial.subject.rollout_code,
        )


@contract(
    "sde-step",
    remedy="Pass the request's `noise_level` and `sde_type` to the scheduler's step, and store the latent and the "
    "log-probability that it returns, unchanged.",
    after=("rollout-parity", "noise-free"),
)
@for_cases()
def sde_step(trial: Trial) -> None:
    """Each stored step is a draw from the configured SDE, and its stored log-probability is the score of that draw.

    Training assumes both. It cannot notice when either is false, since by default it recomputes the old scores.
    """
    rollout, where = trial.rollout, trial.subject.rollout_code
    for sample, column in trial.stored_steps():
        place, step = f"sample {sample}, column {column}", trial.expected(sample, column)
        if column == trial.first_step(sample) == 0:
            _require_standard_normal(rollout.latents[sample, 0], f"{place}: the starting latent", where)
        if step.std > 0:
            noise = (in_layout(rollout.latents[sample, column + 1].cpu(), step.mean) - step.mean) / step.std
            _require_standard_normal(noise, f"{place}: (next latent - mean) / std", where)
        stored = math.nan if rollout.log_probs is None else rollout.log_probs[sample, column].item()
        if not any(abs(stored - score) <= 10 * LOG_PROB_TOLERANCE * max(1, abs(score)) for score in step.log_probs):
            evidence = f"{place}: expected {step.log_probs[0]:.6f}, got {stored:.6f}"
            raise Violation("a stored log-probability is not the score of the stored step", evidence, where)


def _require_standard_normal(noise: torch.Tensor, name: str, where: type | None) -> None:
    mean, std, error = noise.mean().item(), noise.std().item(), STANDARD_ERRORS / math.sqrt(noise.numel())
    if not (abs(mean) < error and abs(std - 1) < error / math.sqrt(2)):
        evidence = f"{name} has mean {mean:.3f} and standard deviation {std:.3f}, not 0 and 1"
        raise Violation("the rollout's noise is not that of the configured SDE", evidence, where)


@contract(
    "outside-window",
    remedy="Step with `noise_level=0` before the window and after it.",
    after=("sde-step",),
)
@for_cases(SMALL.but(steps=5, window=(1, 2, 3), logprobs=False))
def outside_window(trial: Trial) -> None:
    """Before and after the window, the rollout takes the stock pipeline's plain steps.

    Noise there changes the reward through steps that training never sees.
    """
    where, first = trial.subject.rollout_code, trial.first_step(0)
    if first:
        plain = trial.subject.trial(trial.case.but(window=(first, 0, first), noise_level=0.0))
        difference = compare("latent", plain.rollout.latents[0, -1], trial.rollout.latents[0, 0], TOLERANCE)
        require_same(difference, "the steps before the window are not plain", where)
    after = first + trial.rollout.timesteps.shape[1]
    for index, step in enumerate(trial.references[0].steps[after:], after):
        for mismatch in mismatches(evaluations(step.calls), trial.rollout_evaluations, f"step {index}"):
            raise Violation("the steps after the window are not plain", str(mismatch), where)


@contract(
    "unscored-noise",
    remedy="Let `logprobs` decide only whether scores are returned. Validation is told by `noise_level=0`.",
    after=("sde-step", "seed-repeats"),
    hosts=VERL_OMNI,
)
@for_cases(SMALL.but(logprobs=False))
def unscored_noise(trial: Trial) -> None:
    """A rollout that returns no log-probabilities draws the same trajectory as one that does.

    VeRL-Omni trains that way by default, so a rollout that takes it for validation would explore nothing.
    """
    scored = trial.subject.trial(trial.case.but(logprobs=True))
    difference = compare("latents", scored.rollout.latents, trial.rollout.latents, TOLERANCE)
    require_same(difference, "with `logprobs` off, the rollout takes other steps", trial.subject.rollout_code)


@contract(
    "decoded-output",
    remedy="Decode the last latent as the stock pipeline does, and post-process it to a PIL image or to (C, H, W) or "
    "(frames, C, H, W) values in [0, 1].",
    after=("outside-window", "segment-complete"),
)
@for_cases()
def decoded_output(trial: Trial) -> None:
    """The reward sees the stock pipeline's image or video, in the requested size and the host's layout.

    A wrong VAE normalisation or pixel range changes every reward and nothing else.
    """
    where = trial.subject.rollout_code
    for actual, reference in zip(trial.rollout.media, trial.references, strict=True):
        difference = compare("pixels", reference.media, actual, PIXEL_TOLERANCE / 255, scale=255)
        require_same(difference, "the decoded output is not the stock pipeline's", where)
