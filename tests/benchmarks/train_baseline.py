"""One iteration of FlowGRPO on SD3, doing what yifan123/flow_grpo's scripts/train_sd3.py does on one GPU.

As there: fp32 transformer weights under autocast, PEFT layers, both CFG branches in one batch, text encoders in half
precision, the VAE in fp32, TF32 allowed, the negative prompt encoded once, and the last step not trained on. Its
logging, EMA and KL are left out. It detaches the negative branch but still runs the backward pass over it; here, as in
VeRL-Omni's adapters, that branch keeps its gradient, which costs the same.
"""

import math
import time
from collections import defaultdict
from contextlib import contextmanager

import torch
from diffusers import StableDiffusion3Pipeline
from peft import LoraConfig, inject_adapter_in_model

from adapterkit.reference_models.flowgrpo.objective import clipped_objective, group_advantages
from adapterkit.reference_models.flowgrpo.rewards import jpeg

LAYERS = "add_k_proj", "add_q_proj", "add_v_proj", "to_add_out", "to_k", "to_out.0", "to_q", "to_v"
TARGETS = tuple(f"attn.{name}" for name in LAYERS)


class Stopwatch:
    def __init__(self, device):
        self.synchronize = torch.get_device_module(device).synchronize
        self.seconds = defaultdict(list)

    @contextmanager
    def __call__(self, name):
        self.synchronize()
        started = time.perf_counter()
        yield
        self.synchronize()
        self.seconds[name].append(time.perf_counter() - started)


class Baseline:
    def __init__(self, checkpoint, device, settings):
        self.device, self.settings, self.timed = device, settings, Stopwatch(device)
        self.pipeline = pipeline = StableDiffusion3Pipeline.from_pretrained(checkpoint, torch_dtype=torch.bfloat16)
        pipeline.to(device)
        for component in pipeline.components.values():
            if isinstance(component, torch.nn.Module):
                component.requires_grad_(False)
        pipeline.vae.float()
        self.transformer = pipeline.transformer.float()
        config = LoraConfig(
            r=settings.lora_rank, lora_alpha=settings.lora_alpha, init_lora_weights="gaussian", target_modules=TARGETS
        )
        inject_adapter_in_model(config, self.transformer)
        self.weights = {name: weight for name, weight in self.transformer.named_parameters() if weight.requires_grad}
        self.optimizer = torch.optim.AdamW(self.weights.values(), settings.learning_rate, weight_decay=1e-4)
        self.negative = self.encode([""] * settings.batch_size)
        pipeline.scheduler.set_timesteps(settings.num_inference_steps, device=device)
        self.scheduler = pipeline.scheduler

    @torch.no_grad()
    def encode(self, prompts):
        embeds, _, pooled, _ = self.pipeline.encode_prompt(
            prompts,
            None,
            None,
            do_classifier_free_guidance=False,
            max_sequence_length=self.settings.max_sequence_length,
        )
        return embeds, pooled

    def velocity(self, latents, timesteps, text, dtype=torch.float32, autocast=True):
        """`text` holds the embeddings and the pooled ones, the negative prompts' first. CFG is computed in `dtype`."""
        with torch.autocast(self.device, torch.bfloat16, enabled=autocast):
            both = self.transformer(torch.cat([latents] * 2), *text, torch.cat([timesteps] * 2), return_dict=False)[0]
        negative, positive = both.float().to(dtype).chunk(2)
        return (negative + self.settings.guidance_scale * (positive - negative)).float()

    def sde_step(self, velocity, timesteps, latents, following=None):
        sigmas = self.scheduler.sigmas
        index = [self.scheduler.index_for_timestep(timestep) for timestep in timesteps]
        sigma = sigmas[index].view(-1, 1, 1, 1)
        dt = sigmas[[each + 1 for each in index]].view(-1, 1, 1, 1) - sigma
        variance = self.settings.noise_level**2 * sigma / (1 - torch.where(sigma == 1, sigmas[1].item(), sigma))
        mean = latents + (velocity + variance / (2 * sigma) * (latents + (1 - sigma) * velocity)) * dt
        std = (-dt * variance).sqrt()
        if following is None:
            following = mean + std * torch.randn_like(mean)
        density = -((following - mean) / std).square() / 2 - std.log() - math.log(2 * math.pi) / 2
        return following, density.flatten(1).mean(dim=1)

    def log_prob(self, path, timesteps, column, text, autocast=True):
        velocity = self.velocity(path[:, column].float(), timesteps[:, column], text, autocast=autocast)
        return self.sde_step(velocity, timesteps[:, column], path[:, column].float(), path[:, column + 1])[1]

    def iteration(self, prompt):
        """Return the largest error of the importance ratio."""
        settings, vae, size = self.settings, self.pipeline.vae, self.settings.batch_size
        text = [torch.cat(pair) for pair in zip(self.negative, self.encode([prompt] * size), strict=True)]
        timesteps = self.scheduler.timesteps.repeat(size, 1)
        shape = size, self.transformer.config.in_channels, settings.height // 8, settings.width // 8
        path, sampled = [torch.randn(shape, device=self.device, dtype=torch.bfloat16)], []
        with torch.no_grad():
            with self.timed("sampling"):
                for timestep in timesteps.T:
                    latents = path[-1].bfloat16()
                    velocity = self.velocity(latents, timestep, text, torch.bfloat16)
                    following, log_prob = self.sde_step(velocity, timestep[:1], latents.float())
                    path.append(following)
                    sampled.append(log_prob)
            images = vae.decode(path[-1] / vae.config.scaling_factor + vae.config.shift_factor).sample
        pixels = ((images / 2 + 0.5).clamp(0, 1) * 255).round().byte().cpu()
        advantages = group_advantages(torch.tensor([jpeg(pixels, [])]))[0].to(self.device)

        path, errors, trained = torch.stack(path, dim=1), [], settings.num_inference_steps - 1
        with self.timed("training"):
            for column in range(trained):
                log_prob = self.log_prob(path, timesteps, column, text)
                loss = clipped_objective(log_prob, sampled[column], advantages, settings.clip_range).mean()
                (loss / trained).backward()
                errors.append((log_prob.detach() - sampled[column]).expm1().abs().max())
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return max(errors).item()
