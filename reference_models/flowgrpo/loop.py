"""FlowGRPO, in running order: rollout, reward, advantages, replay, loss, update, sync."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from adapterkit.hosts.policy import Policy, Rollout
from adapterkit.records import Row
from adapterkit.reference_models.flowgrpo import checks, learning, pictures
from adapterkit.reference_models.flowgrpo.failures import TrainingFailed
from adapterkit.reference_models.flowgrpo.fast import speed_up
from adapterkit.reference_models.flowgrpo.folder import RunFolder
from adapterkit.reference_models.flowgrpo.lora import Lora
from adapterkit.reference_models.flowgrpo.objective import clipped_objective, group_advantages, kl_penalty
from adapterkit.reference_models.flowgrpo.parity import Probe, check_parity
from adapterkit.reference_models.flowgrpo.prompts import Group, step_groups
from adapterkit.reference_models.flowgrpo.ranks import Ranks
from adapterkit.reference_models.flowgrpo.rewards import Reward, score
from adapterkit.reference_models.flowgrpo.settings import FP32_RATIO_ERROR, Settings

PLAIN_STEPS = 2
"""One step before a sync and one after it take the host's own route, before the fast path takes over."""
SAMPLES_SHOWN = 8


@dataclass
class Batch:
    """B samples of one group, each with W steps to train on."""

    row: Row
    seeds: list[int]
    rollout: Rollout
    old_log_probs: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    ratio_error: float = 0


@dataclass
class Trainer:
    policy: Policy
    lora: Lora
    settings: Settings
    rows: Sequence[Row]
    reward: Reward
    folder: RunFolder
    ranks: Ranks
    say: Callable[[str], None]
    is_fast: bool = False
    needs_sync: bool = True
    explained_ratio_error: float = 0
    """The largest on this path that has proved to be rounding."""

    def run(self) -> Iterator[dict[str, float]]:
        """Check the adapters, then train from the last checkpoint on. Yields each step's metrics."""
        settings, folder = self.settings, self.folder
        state = folder.load()
        row = self.groups(1, slice(1))[0].row
        other = self.groups(2, slice(1))[0].row
        fit_one_batch = [image.size for image in row.images] == [image.size for image in other.images]
        self.check_parity([row, other if fit_one_batch else row], [0, 1])
        if self.policy.rollout_module is not self.policy.module:
            checks.check_sync(self.policy, self.lora, row, settings.sampling)
        if state:
            self.lora.restore(state)
            self.policy.sync()
        folder.begin(settings)

        for step in range(len(folder.history) + 1, settings.steps + 1):
            if settings.fast and not self.is_fast and step > PLAIN_STEPS:
                self.needs_sync = not speed_up(self.policy, self.lora, row, settings, self.ranks.count > 1, self.say)
                self.is_fast, self.explained_ratio_error = True, 0
            metrics = self.step(step)
            stopped = learning.why_stopped(folder.history, settings)
            if self.saves_after(step) or stopped:
                folder.write("pytorch_lora_weights.safetensors", self.lora.for_diffusers())
                folder.save(self.lora.state())
            yield metrics
            if stopped:
                break

        first = self.groups(1, slice(1))[0]
        self.show("samples_after.png", self.roll_out([Group(first.row, first.seeds[:SAMPLES_SHOWN])]))
        folder.write("plot.png", pictures.plot(folder.history))
        if stopped := learning.why_stopped(folder.history, settings):
            raise TrainingFailed(stopped)

    def step(self, step: int) -> dict[str, float]:
        settings, started = self.settings, time.perf_counter()
        torch.manual_seed(settings.seed + step)  # For a reward or a dropout layer that draws from the global generator.

        groups = self.groups(step, self.ranks.share)
        batches = self.roll_out(groups)
        if step == 1:
            self.show("samples_before.png", [batch for batch in batches if batch.row is groups[0].row])

        sizes = [len(batch.rollout.media) for batch in batches]
        scores = [score(self.reward, batch.rollout.media, [batch.row] * len(batch.rollout.media)) for batch in batches]
        rewards = torch.cat(scores).view(len(groups), settings.group_size)
        advantages = group_advantages(rewards).flatten().to(self.policy.setup.device).split(sizes)
        all_rewards = torch.cat(self.ranks.gather(rewards))
        metrics = {"step": step, "reward_mean": all_rewards.mean().item()}
        metrics["reward_std"] = all_rewards.std(dim=1).mean().item()

        for epoch in range(settings.epochs):
            self.lora.optimizer.zero_grad()
            measured = self.backward(batches, advantages)
            if epoch:  # Only the first pass scores the policy that drew the samples.
                del measured["ratio_max_error"]
            metrics.update(measured, grad_norm=self.lora.clip_gradients())
            checks.check_step(metrics, settings.max_ratio_error, is_first_epoch=not epoch)
            if not epoch:
                self.explain_ratio_error(metrics["ratio_max_error"], batches, step)
            self.lora.optimizer.step()
        if self.needs_sync:
            self.policy.sync()

        if self.policy.setup.device == "cuda":
            torch.cuda.synchronize()
            metrics["peak_gpu_gib"] = torch.cuda.max_memory_allocated() / 2**30
        metrics["seconds"] = time.perf_counter() - started
        self.folder.log(metrics)
        return metrics

    def saves_after(self, step: int) -> bool:
        return step % self.settings.save_every == 0 or step == self.settings.steps

    def check_parity(self, rows: Sequence[Row], seeds: Sequence[int]) -> None:
        sampler = self.policy.rollout_module if self.needs_sync else self.policy.module
        check_parity(Probe(self.policy, rows, seeds, self.settings.sampling), sampler)

    def explain_ratio_error(self, error: float, batches: Sequence[Batch], step: int) -> None:
        """An error that would end an fp32 run must prove to be rounding, on the worst batch of each group.

        That can take longer than the step, so it is done for a new largest error, and before each checkpoint.
        """
        if error <= FP32_RATIO_ERROR or (error <= self.explained_ratio_error and not self.saves_after(step)):
            return
        # Every rank takes the same places, since sharded weights need the same calls on all.
        errors = torch.tensor(self.ranks.gather([batch.ratio_error for batch in batches])).amax(dim=0)
        by_group = errors.view(self.settings.prompts // self.ranks.count, -1)
        for group, place in enumerate(by_group.argmax(dim=1).tolist()):
            batch = batches[group * by_group.shape[1] + place]
            self.check_parity([batch.row] * len(batch.seeds), batch.seeds)
        self.explained_ratio_error = max(error, self.explained_ratio_error)

    def groups(self, step: int, share: slice) -> list[Group]:
        return step_groups(self.rows, self.policy.model.recipe, self.settings, step, share)

    def roll_out(self, groups: Sequence[Group]) -> list[Batch]:
        # Before the fast path frees one of the two copies of a real model, larger batches would set the peak memory.
        size = 1 if self.settings.fast and not self.is_fast and not self.policy.model.tiny else self.settings.batch_size
        batches = []
        for group in groups:
            for start in range(0, len(group.seeds), size):
                seeds = group.seeds[start : start + size]
                rollout = self.policy.roll_out([group.row] * len(seeds), seeds, self.settings.sampling)
                checks.check_rollout(rollout)
                batches.append(Batch(group.row, seeds, rollout))
        return batches

    def backward(self, batches: Sequence[Batch], advantages: Sequence[torch.Tensor]) -> dict[str, float]:
        """Replay every stored step, and accumulate the gradient of the mean loss."""
        settings = self.settings
        transitions = sum(batch.rollout.timesteps.numel() for batch in batches)
        records = []
        for batch, advantage in zip(batches, advantages, strict=True):
            assert batch.rollout.log_probs is not None
            for column, sampled_log_prob in enumerate(batch.rollout.log_probs.to(advantage.device).T):
                if settings.kl_weight:
                    with torch.no_grad(), self.lora.disabled():
                        reference = self.policy.replay(batch.rollout, column)
                new = self.policy.replay(batch.rollout, column)
                if not new.log_prob.requires_grad:
                    raise TrainingFailed(checks.NO_GRADIENT)
                # Before the first update the policy is the old one, so its log-probabilities need no pass of their own.
                old_log_prob = batch.old_log_probs.setdefault(column, new.log_prob.detach())

                loss = clipped_objective(new.log_prob, old_log_prob, advantage, settings.clip_range)  # (B,)
                kl = kl_penalty(new.mean, reference.mean, new.std) if settings.kl_weight else torch.zeros_like(loss)
                loss = loss + settings.kl_weight * kl
                (loss.sum() / transitions).backward()

                with torch.no_grad():
                    clipped = (new.log_prob - old_log_prob).expm1().abs() > settings.clip_range
                    ratio_error = (new.log_prob - sampled_log_prob).expm1().abs()
                    records.append(torch.stack([loss, kl, clipped, ratio_error]))

        own = torch.cat(records, dim=1).cpu()
        shares = own[-1].split([batch.rollout.timesteps.numel() for batch in batches])
        for batch, errors in zip(batches, shares, strict=True):
            batch.ratio_error = errors.max().item()
        loss, kl, clipped, ratio_error = torch.cat(self.ranks.gather(own), dim=1)
        return {
            "loss": loss.mean().item(),
            **({"kl": kl.mean().item()} if settings.kl_weight else {}),
            "clip_fraction": clipped.mean().item(),
            "ratio_max_error": ratio_error.max().item(),
        }

    def show(self, name: str, batches: Sequence[Batch]) -> None:
        samples = [sample for batch in batches for sample in batch.rollout.media]
        self.folder.write(name, pictures.sample_grid(samples[:SAMPLES_SHOWN]))
