"""The other ways in which UniRL's algorithms score a diffusion segment."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from adapterkit.calls import compare
from adapterkit.contracts.definition import NotApplicable, Violation, contract
from adapterkit.contracts.properties import require_same
from adapterkit.contracts.trial import TOLERANCE
from adapterkit.contracts.unirl import UNIRL
from adapterkit.contracts.unirl.probes import diffusion_probe, require_error

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject


@contract(
    "replay-means",
    remedy="Stack the means that `strategy.denoise` returns along axis 1, and return them as `prev_sample_means`.",
    after=("segment-complete", "conditions-round-trip"),
    hosts=UNIRL,
)
@torch.no_grad()
def replay_means(subject: Subject) -> None:
    """Replay returns the mean of each step, shaped [B, S, ...].

    The KL penalty and FlowDPPO need them, and fail only once a recipe turns them on.
    """
    probe = diffusion_probe(subject)
    part, where = probe.part(sde_indices=[0, 1, 2]), probe.runtime.stage.replay
    means, expected = probe.replay_steps(part).prev_sample_means, (2, 3, *part.segment.latents.shape[2:])
    if means is None:
        raise Violation("replay returns no `prev_sample_means`", where=where)
    if means.shape != expected:
        raise Violation("`prev_sample_means` has the wrong shape", f"{tuple(means.shape)}, not {expected}", where)


@contract(
    "step-indices",
    remedy="Take `step_indices` as step numbers: use `segment.latents_at`, and raise for one not in `sde_indices`.",
    after=("replay-means", "replay-transition"),
    hosts=UNIRL,
)
@torch.no_grad()
def step_indices(subject: Subject) -> None:
    """Replay scores the steps that it is asked for, in that order, and refuses one that was not recorded.

    A step's number and its place in the segment are equal only while the window starts at 0 and has no gap.
    """
    probe = diffusion_probe(subject)
    part, where = probe.part(num_inference_steps=6, sde_indices=[1, 3]), probe.runtime.stage.replay
    for steps, columns in ((None, [0, 1]), ([3], [1]), ([3, 1], [1, 0])):
        actual = probe.replay_steps(part, steps).log_probs
        difference = compare(f"step_indices {steps}, log_prob", part.segment.sde_logp[:, columns], actual, TOLERANCE)
        require_same(difference, "replay does not score the steps that it is asked for", where)
    require_error(lambda: probe.replay_steps(part, [2]), "replay scores a step that was not an SDE step", where)


@contract(
    "predict-noise",
    remedy="Let `diffuse`, `replay` and `predict_noise_at_step` share one function, CFG included.",
    after=("replay-means", "replay-transition"),
    hosts=UNIRL,
)
@torch.no_grad()
def predict_noise(subject: Subject) -> None:
    """`predict_noise_at_step` gives the prediction from which replay takes its step.

    DiffusionNFT trains through it alone, and has no ratio that would show a difference.
    """
    from adapterkit.hosts.unirl.policy import algorithm_params

    probe = diffusion_probe(subject)
    part, stage = probe.part(sde_indices=[1]), probe.runtime.stage
    segment, params = part.segment, algorithm_params(part.sampling_params)
    sample, (sigma, sigma_next) = segment.latents_at(1), segment.sigmas[1:3]
    expected = probe.replay_steps(part).prev_sample_means[:, 0]
    for given in (sigma, sigma.expand(len(sample))):
        noise = stage.predict_noise_at_step(probe.runtime.conditions(part), sample=sample, sigma=given, params=params)
        mean = stage.strategy.denoise(noise, sample, sigma, sigma_next, eta=params.eta, sigma_max=sigma)[2]
        difference = compare("mean", expected, mean, TOLERANCE)
        require_same(difference, "`predict_noise_at_step` does not agree with replay", stage.predict_noise_at_step)


@contract(
    "trajectory-precision",
    remedy="Hand `strategy.denoise` the latent in its stored dtype: it then rounds the next one before scoring it.",
    after=("replay-transition",),
    hosts=UNIRL,
)
def trajectory_precision(subject: Subject) -> None:
    """With latents stored in fp16 or bf16, the stored latent is the one that was scored.

    A latent that is rounded after scoring starts the ratio outside FlowGRPO's clip range of 1e-4.
    """
    probe = diffusion_probe(subject)
    if not probe.runtime.pipeline_takes("trajectory_precision"):
        raise NotApplicable("the pipeline has no `trajectory_precision`")
    for precision in ("bf16", "fp16"):
        rounding = probe.on(probe.runtime.with_pipeline_settings(trajectory_precision=precision))
        # Little noise makes the rounding a large part of each step.
        difference = rounding.replay_gap(rounding.part(eta=0.02))
        require_same(difference, f"in {precision}, replay scores another latent", probe.runtime.stage.diffuse)


@contract(
    "batched-replay",
    remedy="Repeat every per-row field in `_tile_conditions`, step-major: `type(conditions).concat([conditions] * n)`.",
    after=("replay-means", "replay-transition"),
    hosts=UNIRL,
)
@torch.no_grad()
def batched_replay(subject: Subject) -> None:
    """With `batch_replay_steps`, replay gives what it gives step by step.

    That mode requires `old_logp_source: replay`, under which the ratio is 1 whatever replay computes.
    """
    probe = diffusion_probe(subject)
    if not probe.runtime.pipeline_takes("batch_replay_steps"):
        raise NotApplicable("the pipeline has no `batch_replay_steps`")
    part = probe.part()
    serial, batched = (
        probe.on(probe.runtime.with_pipeline_settings(batch_replay_steps=setting)).replay_steps(part)
        for setting in (False, True)
    )
    where = getattr(probe.runtime.stage, "_tile_conditions", probe.runtime.stage.replay)
    for name in ("prev_sample_means", "log_probs"):
        difference = compare(name, getattr(serial, name), getattr(batched, name), TOLERANCE)
        require_same(difference, "batched replay is not serial replay", where)
