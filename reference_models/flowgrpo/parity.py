"""Replay must repeat the rollout: what goes into the transformer, what comes out, and the step that is made of it.

In bf16 the importance ratio cannot show this, since two transformers' rounding, times the CFG scale, moves it as much
as a wrong CFG rule does. So each of the three is compared apart from the others.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from adapterkit.hosts.policy import Policy, Rollout
from adapterkit.records import Row, Sampling
from adapterkit.reference_models.flowgrpo.answers import Answer, Answers, answering, random_output, real_output
from adapterkit.reference_models.flowgrpo.checks import NEXT, check_rollout
from adapterkit.reference_models.flowgrpo.failures import TrainingFailed
from adapterkit.reference_models.flowgrpo.rounding import BF16_SPACING, EXACT, MARGIN, changing_latents, output_rounding
from adapterkit.reference_models.flowgrpo.settings import FP32_RATIO_ERROR

SLIGHTLY_LARGER = 1.02
"""Enough to round every value another way in bf16, and little enough to leave a fault's effect as it was."""


@dataclass(frozen=True)
class Probe:
    """A few samples, which can be drawn again and again with the same noise."""

    policy: Policy
    rows: Sequence[Row]
    seeds: Sequence[int]
    sampling: Sampling

    def roll_out(self, sampler: torch.nn.Module, answer: Answer) -> Rollout:
        """`sampler` is the transformer that the rollout ends up calling."""
        dtype = torch.bfloat16 if self.policy.setup.precision == "bf16" else torch.float32
        # A scheduler may hand the latents on in the dtype of the answers.
        with _own_randomness(self.policy), answering(sampler, answer), changing_latents(sampler, lambda x: x.to(dtype)):
            return self.policy.roll_out(self.rows, self.seeds, self.sampling)


@dataclass(frozen=True)
class _Replayed:
    """A rollout and its replay, on the same transformer outputs. B samples of W steps, with N values each."""

    rollout: Rollout
    answers: Answers
    mean: torch.Tensor
    """(B, W, N)"""
    noise: torch.Tensor
    """(B, W, N): what the rollout added to the mean, if replay's mean is the rollout's."""
    ratio_error: float


def check_parity(probe: Probe, sampler: torch.nn.Module) -> None:
    # All rollouts come first, since large transformers take turns on the GPU.
    rollout, answers = _sampled(probe, sampler, real_output)
    size = _rms(answers.given[0][1].flatten()).item()
    sizes = [size, size * SLIGHTLY_LARGER] if probe.policy.setup.precision == "bf16" else [size]
    invented = [_sampled(probe, sampler, random_output(each)) for each in sizes]

    real = _replayed(probe.policy, rollout, answers)
    _check_transformer(probe.policy, real)
    _check_sde_step(real, *(_replayed(probe.policy, *each) for each in invented))


def _check_transformer(policy: Policy, real: _Replayed) -> None:
    if not real.answers.repeated and not real.answers.unknown:
        raise TrainingFailed("replay never calls the transformer that training updates")
    with _own_randomness(policy):
        rounding = output_rounding(policy, real.rollout)
    if differences := real.answers.input_differences(rounding):
        listed = "".join(f"\n  {difference}" for difference in differences)
        raise TrainingFailed(f"replay gives the transformer other inputs than the rollout did ({NEXT}):{listed}")
    if difference := real.answers.output_difference(rounding):
        raise TrainingFailed(
            f"training's transformer is not the rollout's: on the same inputs, {difference}. Look for other weights, "
            f"dropout, or a LoRA that did not arrive ({NEXT})"
        )


def _check_sde_step(real: _Replayed, invented: _Replayed, larger: _Replayed | None = None) -> None:
    """The seeds fix the noise. So whatever the transformer says, replay must find the same noise in each step.

    A side may cast its prediction back to bf16. Slightly `larger` outputs show how much that rounds.
    """
    magnitude = _rms(real.mean) + _rms(invented.mean)
    measured = _rms(invented.noise - (larger or invented).noise)
    rounding = MARGIN * torch.minimum(measured, BF16_SPACING / 2 * magnitude)  # Any more is not bf16's.
    ratio_error = max(real.ratio_error, invented.ratio_error)
    gap, spread = _rms(real.noise - invented.noise), _rms(real.noise)
    wrong = gap > rounding + EXACT * magnitude
    if wrong.any():
        sample, column = wrong.nonzero()[0].tolist()
        raise TrainingFailed(
            "from the same transformer outputs, replay takes another step than the rollout did: at timestep "
            f"{real.rollout.timesteps[sample, column]:.4g} their means are {(gap / spread)[sample, column]:.2g} "
            f"standard deviations apart, and the importance ratio is off by {ratio_error:.2g}. Compare the guided "
            f"prediction (CFG scale, anchor, norm rescale, sign), then the noise level and the sigmas ({NEXT})"
        )
    limit = FP32_RATIO_ERROR + (rounding / spread).max().item()
    if ratio_error > limit:
        raise TrainingFailed(
            f"from the same transformer outputs, the importance ratio is off by {ratio_error:.2g} (limit {limit:.2g}): "
            f"the two sides score a step differently. Compare their noise level and log-probability ({NEXT})"
        )


def _sampled(probe: Probe, sampler: torch.nn.Module, invent: Answer) -> tuple[Rollout, Answers]:
    answers = Answers(invent)
    rollout = probe.roll_out(sampler, answers.record)
    check_rollout(rollout)
    if not answers.given:
        raise TrainingFailed("the rollout never calls the transformer that training sends its updates to")
    return rollout, answers


def _replayed(policy: Policy, rollout: Rollout, answers: Answers) -> _Replayed:
    assert rollout.log_probs is not None
    with _own_randomness(policy), answering(policy.module, answers.repeat), _as_in_training():
        steps = [policy.replay(rollout, column) for column in range(rollout.timesteps.shape[1])]
    log_probs = torch.stack([step.log_prob.detach().cpu() for step in steps], dim=1)
    mean = torch.stack([step.mean.detach().cpu().flatten(1) for step in steps], dim=1).float()
    if not (log_probs.isfinite().all() and mean.isfinite().all()):
        raise TrainingFailed("replay is not finite: its log-probabilities or means hold NaN or infinity")
    noise = rollout.latents[:, 1:].cpu().flatten(2) - mean
    ratio_error = (log_probs - rollout.log_probs.cpu()).expm1().abs().max().item()
    return _Replayed(rollout, answers, mean, noise, ratio_error)


@contextmanager
def _own_randomness(policy: Policy) -> Iterator[None]:
    """A package draws the same from the global generators each time, and the run's own draws stay as they were."""
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if policy.setup.device == "cuda" else []):
        torch.manual_seed(0)
        yield


@contextmanager
def _as_in_training() -> Iterator[None]:
    """Gradients are on, since a package may act on that. No activation is kept, since no backward pass follows."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
        yield


def _rms(values: torch.Tensor) -> torch.Tensor:
    return values.square().mean(dim=-1).sqrt()
