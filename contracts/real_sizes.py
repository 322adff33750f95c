"""The recipe's own settings, with the pixel areas that a twin otherwise has turned down."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch

from adapterkit.calls import Evaluation
from adapterkit.contracts import replay, trajectory
from adapterkit.contracts.cases import Case
from adapterkit.contracts.definition import NotApplicable, Violation, contract
from adapterkit.contracts.mismatches import kind_of
from adapterkit.contracts.opening import opening
from adapterkit.contracts.refusals import is_refusal, note_refusal
from adapterkit.contracts.tokens import recorded_token_ids
from adapterkit.contracts.trial import Trial
from adapterkit.contracts.wire import arguments_of
from adapterkit.reference_models.twins.areas import real_pixel_areas

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject

MOST_PIXELS = 5 * 512 * 512
"""In all frames together. A larger sample is followed only as far as the first transformer call."""


@contextmanager
def _recipe_trial(subject: Subject) -> Iterator[Trial]:
    """It has a policy of its own, since a pipeline may copy an area as it loads."""
    policy = subject.open_policy()
    subject.stock.settle()
    recipe = policy.model.recipe
    size = recipe.resolution, recipe.resolution
    case = (subject.acceptance.plainest or Case()).but(
        size=size,
        image_size=size,
        images=max(recipe.min_images, 1),
        true_cfg_scale=recipe.true_cfg_scale,
        guidance_scale=recipe.guidance_scale,
    )
    trial = Trial(subject, case, policy)
    trial.sampling = dataclasses.replace(trial.sampling, num_frames=recipe.num_frames)
    with real_pixel_areas():
        yield trial


@contract(
    "recipe-settings",
    remedy="Support these settings. If you launch with others, state those under `recipe` in pyproject.toml.",
    after=("replay-parity",),
)
def recipe_settings(subject: Subject) -> None:
    """Both sides run, and agree, at the recipe's own resolution, length and CFG scales.

    A package may refuse other settings, but with these refused the run that you launch cannot start.
    """
    with _recipe_trial(subject) as trial:
        sampling = trial.sampling
        try:
            if sampling.height * sampling.width * sampling.num_frames > MOST_PIXELS:
                opening(trial.policy.rollout_module, trial.roll_out)
                trial.policy.sigmas(sampling)
                return
            trajectory.trajectory_shape.check(trial)
            trajectory.output_size.check(trial)
            replay.replay_parity.check(trial)
        except Violation:
            raise
        except Exception as error:
            if not is_refusal(error, subject):
                subject.stock.require_runs(trial)
                raise
            note_refusal(subject, _described(trial), error)
            raise Violation("the package refuses its recipe's own settings", f"{_described(trial)}: {error}") from error


def _described(trial: Trial) -> str:
    names = ("height", "width", "num_frames", "true_cfg_scale", "guidance_scale", "max_sequence_length")
    return ", ".join(f"{name} {getattr(trial.sampling, name)}" for name in names)


@contract(
    "pixel-areas",
    remedy="Scale the condition image to the stock pipeline's own areas, for the VAE and for the text encoder.",
    after=("recipe-settings", "condition-resize"),
)
def pixel_areas(subject: Subject) -> None:
    """At its real size, a condition image becomes as many tokens as in the stock pipeline.

    The other contracts turn all fixed pixel areas down to one small value, where 384 x 384 and 1024 x 1024 are alike.
    """
    subject.needs_images()
    with _recipe_trial(subject) as trial:
        pipeline, run = next(subject.stock.samplers())
        # One frame shows the areas as well as many.
        trial.sampling = trial.case.sampling(trial.policy.model.recipe)
        with recorded_token_ids(trial.policy.rollout_parts.values()) as encoded:
            rollout = opening(trial.policy.rollout_module, trial.roll_out)
        stock = opening(pipeline.transformer, partial(run, trial.rows[0], trial.sampling))
    if rollout is None or stock is None:
        raise NotApplicable("the transformer is never called")
    # The ids are expanded for the image as it was sent, so an adapter may rightly show the encoder that one.
    is_shown_as_sent = subject.setup.package.host == "verl-omni" and arguments_of(trial)["prompt_ids"] in encoded
    kinds = {"latents"} if is_shown_as_sent or not trial.policy.model.recipe.image_label else {"latents", "text"}
    actual = _shapes(rollout.evaluation)
    for name, expected in _shapes(stock.evaluation).items():
        if kind_of(name, stock.evaluation) in kinds and actual.get(name, expected) != expected:
            side = trial.policy.model.recipe.resolution
            evidence = f"from a {side}x{side} image, {name}: expected shape {expected}, got {actual[name]}"
            message = "at its real size, the condition image is scaled to another area than in the stock pipeline"
            raise Violation(message, evidence, subject.rollout_code)


def _shapes(evaluation: Evaluation) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in evaluation.arguments.items() if torch.is_tensor(value)}
