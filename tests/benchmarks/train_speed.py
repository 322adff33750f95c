"""Time the trainer on one GPU, with random weights of real size: python -m tests.benchmarks.train_speed CASE

sd3    SD3.5-Medium beside the flow_grpo baseline, and the two sides' gradients beside fp32
edit   FLUX.2 Klein 4B editing, the fast path beside the run's own second step, which is plain
large  one step of Qwen-Image-Edit-Plus's 20 B transformer

Without a GPU each case runs on the tiny twin, which only shows that the script works.
"""

import dataclasses
import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path

import diffusers
import torch
import transformers

from adapterkit import hosts
from adapterkit.hosts.policy import Setup
from adapterkit.project.discovery import find_packages
from adapterkit.project.importing import make_importable
from adapterkit.records import Recipe
from adapterkit.reference_models.flowgrpo.folder import RunFolder
from adapterkit.reference_models.flowgrpo.loop import PLAIN_STEPS, Trainer
from adapterkit.reference_models.flowgrpo.merged import round_without_bias, rounding_noise
from adapterkit.reference_models.flowgrpo.objective import clipped_objective
from adapterkit.reference_models.flowgrpo.placement import prepare_lora
from adapterkit.reference_models.flowgrpo.prompts import SYNTHETIC_PROMPTS, synthetic_rows
from adapterkit.reference_models.flowgrpo.ranks import Ranks
from adapterkit.reference_models.flowgrpo.rewards import jpeg
from adapterkit.reference_models.flowgrpo.settings import Settings, choose_settings
from tests.benchmarks.train_baseline import TARGETS, Baseline
from tests.benchmarks.train_models import write_project

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = DEVICE == "cuda"
TIMED_STEPS = 5 if ON_GPU else 1
FAST_RUN = {"steps": PLAIN_STEPS + 1 + TIMED_STEPS, "compile": ON_GPU}


def options(side, **more):
    side = side if ON_GPU else 64
    return {"precision": "bf16", "prompts": 1, "height": side, "width": side, "save_every": 100, **more}


def report(**figures):
    print(", ".join(f"{name} {value:.4g}" for name, value in figures.items()), flush=True)


def peak_memory():
    """The peaks since the last call: of tensors, and of all that the allocator held."""
    if not ON_GPU:
        return {}
    peaks = {"peak_gib": torch.cuda.max_memory_allocated(), "reserved_gib": torch.cuda.max_memory_reserved()}
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return {name: size / 2**30 for name, size in peaks.items()}


def open_trainer(folder, checkpoint, chosen, lora_targets=Recipe.lora_targets):
    """What `adapterkit train` builds."""
    (package,) = find_packages([folder], str(checkpoint))
    package = dataclasses.replace(package, recipe={"lora_targets": lora_targets})
    hosts.preload([package], DEVICE)
    make_importable(package)
    policy = hosts.open_policy(Setup(package, folder, DEVICE, "bf16", shrink=False, place_module=False))
    settings = choose_settings(chosen, policy.model, DEVICE, ranks=1)
    rows = synthetic_rows(policy.model.recipe, (settings.width, settings.height))
    lora = prepare_lora(policy, settings, Ranks())
    (folder / "run").mkdir(exist_ok=True)
    return Trainer(policy, lora, settings, rows, jpeg, RunFolder(folder / "run", False, True), Ranks(), print)


def run(trainer, timed):
    """Return the median time of the last `timed` steps."""
    started, ends = time.perf_counter(), []
    for metrics in trainer.run():
        ends.append(time.perf_counter() - started)
        report(**metrics)
    history = trainer.folder.history[-timed:]
    seconds = statistics.median(line["seconds"] for line in history)
    warm_up = ends[-timed] - history[0]["seconds"]
    ratio_error = max(line["ratio_max_error"] for line in history)
    report(iteration_s=seconds, warm_up_s=warm_up, ratio_error=ratio_error, **peak_memory())
    return seconds


def run_baseline(checkpoint, settings):
    torch.backends.cuda.matmul.allow_tf32 = True
    baseline, errors = Baseline(checkpoint, DEVICE, settings), []
    for prompt in SYNTHETIC_PROMPTS[: 1 + TIMED_STEPS]:
        with baseline.timed("iteration"):
            errors.append(baseline.iteration(prompt))
    seconds = {name: statistics.median(values[1:]) for name, values in baseline.timed.seconds.items()}
    report(
        rollout_step_ms=1000 * seconds["sampling"] / settings.num_inference_steps,
        train_step_ms=1000 * seconds["training"] / (settings.num_inference_steps - 1),
        iteration_s=seconds["iteration"],
        warm_up_s=baseline.timed.seconds["iteration"][0],
        ratio_error=max(errors[1:]),
    )
    torch.backends.cuda.matmul.allow_tf32 = False
    return seconds["iteration"]


def compare_gradients(trainer, checkpoint):
    """The fast path and the baseline beside plain fp32, on one batch and the LoRA as trained."""
    (batch,) = trainer.roll_out(trainer.groups(1, slice(1)))
    advantages = torch.linspace(-1.5, 1.5, trainer.settings.batch_size, device=DEVICE)
    trainer.lora.optimizer.zero_grad()
    trainer.backward([batch], [advantages])
    columns = list(batch.old_log_probs)
    results = {"fast": (torch.stack(list(batch.old_log_probs.values())), flat_gradient(trainer.lora.parameters))}

    baseline = Baseline(checkpoint, DEVICE, trainer.settings)
    baseline.transformer.load_state_dict(trainer.lora.weights(), strict=False)
    baseline.transformer.enable_gradient_checkpointing()
    # vLLM-Omni's pipeline rounds the timestep to bf16, which is another input and not noise.
    baseline.transformer.register_forward_pre_hook(lambda _, args: (*args[:-1], args[-1].bfloat16().float()))
    fields = batch.rollout.payload.fields
    embeds = torch.cat([fields["negative_prompt_embeds"], fields["prompt_embeds"]])
    pooled = torch.cat([value for name, value in sorted(fields.items()) if "pooled" in name])
    text = [embeds[:, fields["prompt_embeds_mask"][0].bool()].float().to(DEVICE), pooled.float().to(DEVICE)]
    path, timesteps = (tensor.to(DEVICE, copy=True) for tensor in (batch.rollout.latents, batch.rollout.timesteps))
    for name in ("baseline", "fp32"):
        baseline.optimizer.zero_grad()
        log_probs = []
        for column in columns:
            log_prob = baseline.log_prob(path, timesteps, column, text, autocast=name == "baseline")
            (clipped_objective(log_prob, log_prob.detach(), advantages, 1e-4).mean() / len(columns)).backward()
            log_probs.append(log_prob.detach())
        results[name] = torch.stack(log_probs), flat_gradient(baseline.weights)

    exact_log_probs, exact_gradient = results.pop("fp32")
    for name, (log_probs, gradient) in results.items():
        print(f"{name} against fp32: ", end="")
        report(
            loss_gap=clipped_objective(log_probs, exact_log_probs, advantages, clip_range=1).mean().abs(),
            log_prob_gap=(log_probs - exact_log_probs).abs().max(),
            gradient_error=(gradient - exact_gradient).norm() / exact_gradient.norm(),
            gradient_cosine=torch.cosine_similarity(gradient, exact_gradient, dim=0),
        )


def flat_gradient(weights):
    gradients = (torch.zeros_like(each) if each.grad is None else each.grad for _, each in sorted(weights.items()))
    return torch.cat([gradient.flatten() for gradient in gradients])


@torch.no_grad()
def report_rounding(trainer):
    """How much of the LoRA's update the bf16 weights hold, 1 being all of it; and of one a hundred times smaller."""
    for shrink in (1, 100):
        sums = torch.zeros(3, device=DEVICE)
        for layer in trainer.lora.layers:
            base, update = layer.base_layer.weight.float(), layer.get_delta_weight("default") / shrink
            ours = round_without_bias(base + update, rounding_noise(base.shape, base.device))
            changes = update, ours - base, (base + update).bfloat16() - base
            sums += torch.stack([(change * update).sum() for change in changes])
        report(shrink=shrink, update_kept=sums[1] / sums[0], if_rounded_to_nearest=sums[2] / sums[0])


def sd3(folder):
    checkpoint = write_project("MyImagePipeline", "StableDiffusion3Pipeline", folder, DEVICE)
    work = {"group_size": 4, "batch_size": 4, "guidance_scale": 4.5, "max_sequence_length": 128}
    chosen = options(512, **work, **FAST_RUN)
    peak_memory()
    print("baseline")
    baseline_seconds = run_baseline(checkpoint, Settings(**chosen))
    report(**peak_memory())
    print("adapterkit train")
    trainer = open_trainer(folder, checkpoint, chosen, lora_targets=TARGETS)
    report(speed_up=baseline_seconds / run(trainer, TIMED_STEPS))
    report_rounding(trainer)
    compare_gradients(trainer, checkpoint)


def edit(folder):
    checkpoint = write_project("MyEditPipeline", "Flux2KleinPipeline", folder, DEVICE)
    peak_memory()
    trainer = open_trainer(
        folder, checkpoint, options(384, group_size=2, batch_size=2, max_sequence_length=128, **FAST_RUN)
    )
    seconds = run(trainer, TIMED_STEPS)
    report(speed_up=trainer.folder.history[PLAIN_STEPS - 1]["seconds"] / seconds)


def large(folder):
    checkpoint = write_project("MyEditPipeline", "QwenImageEditPlusPipeline", folder, DEVICE, text_layers=2)
    peak_memory()
    chosen = options(512, group_size=2, num_inference_steps=3, gradient_checkpointing=True)
    trainer = open_trainer(folder, checkpoint, chosen)
    report(billion_parameters=sum(weight.numel() for weight in trainer.policy.module.parameters()) / 1e9)
    run(trainer, 1)


if __name__ == "__main__":
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        {"sd3": sd3, "edit": edit, "large": large}[sys.argv[1]](Path(scratch))
