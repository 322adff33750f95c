"""The stored window and the schedule that it lies on."""

from __future__ import annotations

import itertools

import torch

from adapterkit.calls import compare
from adapterkit.contracts.definition import Violation, contract
from adapterkit.contracts.properties import for_cases, require_same
from adapterkit.contracts.trial import SIGMA_TOLERANCE, Trial, holds

GRID = 16


@contract(
    "trajectory-shape",
    remedy="Store the latent before the window's first step and after each of its steps, in fp32.",
    after=("rollout-output", "batch-axis"),
)
@for_cases()
def trajectory_shape(trial: Trial) -> None:
    """A window of W steps gives W + 1 latents in fp32, W timesteps and W log-probabilities, all finite.

    Training reads column `step` of each, and column `step + 1` of the latents.
    """
    rollout, where = trial.rollout, trial.subject.rollout_code
    stored = {"latents": rollout.latents, "timesteps": rollout.timesteps, "log-probabilities": rollout.log_probs}
    shapes = {name: tuple(value.shape) for name, value in stored.items() if value is not None}
    evidence = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    if rollout.timesteps.ndim != 2 or not rollout.timesteps.numel():
        raise Violation("the rollout stores no timestep to train on", evidence, where)
    samples, steps = len(trial.rows), trial.sampling.sde_window_size or rollout.timesteps.shape[1]
    if shapes.pop("latents")[:2] != (samples, steps + 1) or set(shapes.values()) != {(samples, steps)}:
        raise Violation("the stored trajectory does not fit its window", f"{evidence}, for {steps} steps", where)
    if rollout.latents.dtype != torch.float32:
        raise Violation(f"the latents are stored in {rollout.latents.dtype}, not in fp32", where=where)
    for name, value in stored.items():
        if value is not None and not value.isfinite().all():
            raise Violation(f"the stored {name} hold NaN or infinity", where=where)


@contract(
    "output-size",
    remedy="Use the request's height and width, or raise a ValueError that says which sizes the model takes.",
    after=("rollout-output",),
)
@for_cases()
def output_size(trial: Trial) -> None:
    """The output has the requested size, up to rounding to the patch grid.

    Training takes the size from its config, not from the rollout, for its schedule and its positions.
    """
    shape, asked = trial.rollout.media.shape, trial.case.size
    # Which axes these are is for `decoded-output` to judge.
    if not any(abs(h - asked[0]) < GRID and abs(w - asked[1]) < GRID for h, w in itertools.pairwise(shape)):
        evidence = f"asked for {asked}, got shape {tuple(shape[1:])}"
        raise Violation("the output does not have the requested size", evidence, trial.subject.rollout_code)


@contract(
    "schedule",
    remedy="Compute the sigmas and mu as the stock pipeline does, from the target's tokens alone, on both sides. Store "
    "the scheduler's own timesteps, not the transformer's argument.",
    after=("trajectory-shape", "output-size", "sigmas-verbatim"),
)
@for_cases()
def schedule(trial: Trial) -> None:
    """Training's sigmas are the stock pipeline's, and every stored timestep is exactly one of them.

    Replay finds each sigma by an exact match of the timestep, and a schedule of its own trains another sampler. A
    checkpoint with a multistep solver, which has no SDE form, still sets the shift.
    """
    if len(trial.sigmas) != trial.case.steps + 1:
        evidence = f"{len(trial.sigmas) - 1} steps instead of {trial.case.steps}"
        raise Violation(
            "training's schedule has the wrong length", evidence, trial.subject.training_code("set_timesteps")
        )
    if not trial.policy.pins_schedule and not trial.subject.stock.schedule_departure(trial):
        difference = trial.subject.stock.schedule_difference(trial)
        message = "training's sigmas are not the stock pipeline's"
        require_same(difference, message, trial.subject.training_code("set_timesteps"))
    for sample, timesteps in enumerate(trial.rollout.timesteps):
        first = trial.first_step(sample)
        difference = compare(
            "timesteps", trial.sigmas[first : first + len(timesteps)] * 1000, timesteps, SIGMA_TOLERANCE
        )
        require_same(difference, "the stored timesteps are not on training's schedule", trial.subject.rollout_code)


@contract(
    "window-alignment",
    remedy="Draw the window inside `sde_window_range`, and store each timestep beside the latent that it was used on.",
    after=("schedule",),
)
@for_cases()
def window_alignment(trial: Trial) -> None:
    """The window lies in its range, and each stored latent is the one that was denoised at its stored timestep.

    A window that is off by one step gives finite, plausible log-probabilities for transitions that never happened.
    """
    where = trial.subject.rollout_code
    low, high = trial.sampling.sde_window_range or (0, trial.case.steps)
    for sample, column in trial.stored_steps():
        if not low <= (step := trial.first_step(sample) + column) < high:
            raise Violation("the window leaves its range", f"step {step} is outside [{low}, {high})", where)
        trial.evaluations_at(sample, column)
    if len(trial.rows) > 1:
        return
    per_step, spare = divmod(len(trial.rollout_evaluations), trial.case.steps)
    if not per_step:
        raise Violation("the rollout takes fewer steps than it was asked for", where=where)
    for column, latent in enumerate(trial.rollout.latents[0, :-1] if not spare else []):
        used_at = [holds(each, latent) for each in trial.rollout_evaluations].index(True) // per_step
        if used_at != trial.first_step(0) + column:
            evidence = f"column {column} was denoised at step {used_at}, but has the timestep of another"
            raise Violation("the stored latents and timesteps are out of step", evidence, where)
