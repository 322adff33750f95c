"""Flow matching's Euler step as a Gaussian transition, so that it has a log-probability.

The order of the arithmetic is VeRL-Omni's, which makes the results equal to the last bit.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.utils import BaseOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

Generators = torch.Generator | list[torch.Generator] | None

_LOG_SQRT_TWO_PI = torch.tensor(2 * math.pi, dtype=torch.float32, device="cpu").sqrt().log().item()


class _Transition(NamedTuple):
    mean: Tensor
    std_dev_t: Tensor
    """What the scheduler reports."""
    spread: Tensor
    """The standard deviation of the next sample."""


def _sde(x: Tensor, v: Tensor, sigma: Tensor, after: Tensor, noise: Any, second_sigma: Tensor) -> _Transition:
    """Flow-GRPO. Its diffusion term is infinite at sigma 1, where the schedule's second sigma stands in."""
    dt = after - sigma
    std = (sigma / (1 - torch.where(sigma == 1, second_sigma, sigma))).sqrt() * noise
    mean = x * (1 + std**2 / (2 * sigma) * dt) + v * (1 + std**2 * (1 - sigma) / (2 * sigma)) * dt
    return _Transition(mean, std, std * (-dt).sqrt())


def _cps(x: Tensor, v: Tensor, sigma: Tensor, after: Tensor, noise: Any) -> _Transition:
    """Coefficients-preserving sampling: fresh noise replaces a share of the predicted noise."""
    angle = noise * (math.pi / 2)
    std = after * (angle.sin() if isinstance(angle, Tensor) else math.sin(angle))
    mean = (x - sigma * v) * (1 - after) + (x + v * (1 - sigma)) * (after**2 - std**2).sqrt()
    return _Transition(mean, std, std)


def _dance_sde(x: Tensor, v: Tensor, sigma: Tensor, after: Tensor, noise: Any) -> _Transition:
    """DanceGRPO: a constant diffusion term, and the score's correction to the drift."""
    dt = after - sigma
    score = -(x - (x - sigma * v) * (1 - sigma)) / sigma**2
    std = noise * (-dt).sqrt()
    return _Transition(x + dt * v + -0.5 * noise**2 * score * dt, std, std)


@dataclass
class FlowMatchSDEDiscreteSchedulerOutput(BaseOutput):
    prev_sample: Tensor
    log_prob: Tensor | None
    prev_sample_mean: Tensor
    std_dev_t: Tensor


class FlowMatchSDEDiscreteScheduler(FlowMatchEulerDiscreteScheduler):
    _step_index: int

    def step(
        self,
        model_output: Tensor,
        timestep: float | Tensor,
        sample: Tensor,
        s_churn: float = 0.0,
        s_tmin: float = 0.0,
        s_tmax: float = math.inf,
        s_noise: float = 1.0,
        generator: Generators = None,
        per_token_timesteps: Tensor | None = None,
        return_dict: bool = True,
        noise_level: float | Tensor = 0.7,
        prev_sample: Tensor | None = None,
        sde_type: str = "sde",
        return_logprobs: bool = True,
        include_logprob_normalizer: bool = True,
    ) -> Any:
        """The rollout's step: `timestep` places the first call in the schedule, and later calls count on from it."""
        if isinstance(timestep, (int, torch.IntTensor, torch.LongTensor)):
            raise ValueError("step() takes one of scheduler.timesteps, not an integer index.")
        if self.step_index is None:
            self._init_step_index(timestep)
        result = self.sample_previous_step(
            sample=sample.float(),
            model_output=model_output,
            generator=generator,
            per_token_timesteps=per_token_timesteps,
            noise_level=noise_level,
            prev_sample=None if prev_sample is None else prev_sample.float(),
            sde_type=sde_type,
            return_logprobs=return_logprobs,
            include_logprob_normalizer=include_logprob_normalizer,
        )
        self._step_index += 1
        return FlowMatchSDEDiscreteSchedulerOutput(*result) if return_dict else result

    def sample_previous_step(
        self,
        sample: Tensor,
        model_output: Tensor,
        timestep: Tensor | None = None,
        generator: Generators = None,
        per_token_timesteps: Tensor | None = None,
        noise_level: float | Tensor = 0.7,
        prev_sample: Tensor | None = None,
        sde_type: str = "sde",
        return_logprobs: bool = True,
        return_sqrt_dt: bool = False,
        include_logprob_normalizer: bool = True,
    ) -> tuple[Any, ...]:
        """Draw the next sample, or score `prev_sample`: `(prev_sample, log_prob, mean, std_dev_t[, sqrt_dt])`."""
        assert sde_type in ("sde", "cps", "dance_sde"), f"unknown sde_type {sde_type!r}"
        for name, value in {"sample": sample, "model_output": model_output, "prev_sample": prev_sample}.items():
            assert value is None or value.dtype == torch.float32, f"{name} must be float32, not {value.dtype}"
        if per_token_timesteps is not None:
            raise NotImplementedError("The SDE step has no per-token timesteps.")

        sigma, after = self._sigmas_around(timestep, sample.ndim)
        state = sample, model_output, sigma, after, noise_level
        if sde_type == "sde":
            mean, std_dev_t, spread = _sde(*state, self.sigmas[1])
        else:
            mean, std_dev_t, spread = _cps(*state) if sde_type == "cps" else _dance_sde(*state)
        if prev_sample is None:
            noise = randn_tensor(model_output.shape, generator, model_output.device, model_output.dtype)
            prev_sample = mean + spread * noise

        log_prob = None
        if return_logprobs:
            log_prob = -((prev_sample.detach() - mean) ** 2)
            if sde_type != "cps":  # CPS scores by the squared distance alone.
                log_prob = log_prob / (2 * spread**2)
                if include_logprob_normalizer:
                    log_prob = log_prob - spread.log() - _LOG_SQRT_TWO_PI
            log_prob = log_prob.mean(dim=tuple(range(1, log_prob.ndim)))

        result = prev_sample, log_prob, mean, std_dev_t
        if not return_sqrt_dt:
            return result
        sqrt_dt = (sigma - after).sqrt()
        return *result, sqrt_dt.repeat(len(sample)) if timestep is None else sqrt_dt.flatten()

    def _sigmas_around(self, timestep: Tensor | None, ndim: int) -> tuple[Tensor, Tensor]:
        """The sigmas before and after the step: the current one, or each sample's own."""
        if timestep is None:
            return self.sigmas[self.step_index], self.sigmas[self.step_index + 1]
        # Searching on the host waits for the GPU once, not once per sample.
        schedule = self.timesteps.cpu()
        indices = torch.tensor([self.index_for_timestep(each, schedule) for each in torch.as_tensor(timestep).cpu()])
        indices = indices.to(self.sigmas.device, non_blocking=True).view(-1, *[1] * (ndim - 1))
        return self.sigmas[indices], self.sigmas[indices + 1]
