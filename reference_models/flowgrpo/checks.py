"""What makes a run a smoke test. Each check raises `TrainingFailed` with the cause."""

import dataclasses
import math
from collections.abc import Mapping

import torch

from adapterkit.calls import Evaluation, closest, evaluations, record_calls
from adapterkit.hosts.policy import Policy, Rollout
from adapterkit.records import Row, Sampling
from adapterkit.reference_models.flowgrpo.failures import TrainingFailed
from adapterkit.reference_models.flowgrpo.learning import is_tied
from adapterkit.reference_models.flowgrpo.lora import Lora
from adapterkit.reference_models.flowgrpo.rounding import EXACT, MARGIN, output_rounding

PROBE_STRENGTH = 0.5
"""How large the probing LoRA's output is, beside a layer's input."""
UPDATE_TOLERANCE = 0.01
"""The share of the probing LoRA's effect on which the two sides may disagree, beyond their rounding."""
NEXT = "`adapterkit verify` can say more"
NO_GRADIENT = "no gradient flows from the log-probabilities to the LoRA: look for detach or no_grad"


def check_rollout(rollout: Rollout) -> None:
    if rollout.log_probs is None:
        raise TrainingFailed("the rollout returned no log-probabilities, though it was asked for them")
    for name, values in (("latents", rollout.latents), ("log-probabilities", rollout.log_probs)):
        if not values.isfinite().all():
            raise TrainingFailed(f"the rollout's {name} are not finite")


def check_sync(policy: Policy, lora: Lora, row: Row, sampling: Sampling) -> None:
    """Each LoRA target must move the rollout, and all together must move both sides alike.

    A real update is too small to tell from rounding, so a large one goes down the same route.
    """
    sampling = dataclasses.replace(sampling, num_inference_steps=2)
    original = lora.weights()
    probe = _probe(original, lora.scale)

    def sample_with(weights: Mapping[str, torch.Tensor]) -> tuple[Rollout, list[Evaluation]]:
        lora.set_weights({**original, **weights})
        policy.sync()
        with record_calls(policy.rollout_module) as calls:
            return policy.roll_out([row], [0], sampling), evaluations(calls)

    def felt_by_replay(rollout: Rollout, sampled: list[Evaluation]) -> torch.Tensor:
        with record_calls(policy.module) as calls, torch.no_grad():
            policy.replay(rollout, 0)
        return closest(sampled[0], evaluations(calls), EXACT).output.float()

    plain, before = sample_with({})
    missed = []
    for target in policy.model.recipe.lora_targets:
        part = {name: weight for name, weight in probe.items() if f".{target}.lora_" in f".{name}"}
        if part and torch.equal(sample_with(part)[1][0].output, before[0].output):
            missed.append((target, part))
    probed, after = sample_with(probe)
    effect = after[0].output.float() - before[0].output.float()
    gap = felt_by_replay(probed, after) - after[0].output.float()
    rounding = output_rounding(policy, probed) * after[0].output.float().norm()
    lora.set_weights(original)
    base = felt_by_replay(plain, before)
    lost = []
    for target, part in missed:  # A layer whose output the model throws away moves neither side.
        lora.set_weights({**original, **part})
        if not torch.equal(felt_by_replay(plain, before), base):
            lost.append(target)
    lora.set_weights(original)
    policy.sync()
    if lost:
        raise TrainingFailed(
            f"the rollout did not take the update: a LoRA on {', '.join(lost)} changes training but not the rollout. "
            "The engine drops a name that matches none of its layers; see map_lora_update_to_engine"
        )
    gap_before = (base - before[0].output.float()).norm()
    if not _is_same_update(effect, gap, rounding=torch.maximum(rounding, gap_before)):
        raise TrainingFailed(
            f"the rollout did not take the update as training did: a LoRA moves its output by {effect.norm():.3g}, and "
            f"leaves it {gap.norm():.3g} from training's. Some layers miss it, or take it at another scale ({NEXT})"
        )


def _is_same_update(effect: torch.Tensor, gap: torch.Tensor, rounding: torch.Tensor) -> bool:
    """Rounding points every way, so little of it lies along the `effect`. A lost or weaker update lies all along it."""
    size = effect.norm()
    is_small = gap.norm() <= UPDATE_TOLERANCE * size + MARGIN * rounding
    # The last term is for the rounding of the one output that both `effect` and `gap` were taken from.
    is_unrelated = (gap * effect).sum().abs() <= UPDATE_TOLERANCE * size**2 + size * rounding / 2 + rounding**2
    return bool(is_small and is_unrelated)


def _probe(weights: Mapping[str, torch.Tensor], scale: float) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    gain = math.sqrt(PROBE_STRENGTH / scale)
    return {
        name: torch.randn(weight.shape, generator=generator) * gain / math.sqrt(weight[0].numel())
        for name, weight in weights.items()
    }


def check_step(metrics: Mapping[str, float], max_ratio_error: float, is_first_epoch: bool) -> None:
    """In later epochs, clipping may leave no gradient with nothing wrong."""
    if broken := [f"{name} is {value}" for name, value in metrics.items() if not math.isfinite(value)]:
        raise TrainingFailed(f"replay is not finite: {', '.join(broken)}")
    if metrics["ratio_max_error"] > max_ratio_error:
        raise TrainingFailed(
            f"the importance ratio is off by {metrics['ratio_max_error']:.2g} before the update (limit "
            f"{max_ratio_error:g}): replay does not score the policy that drew the samples ({NEXT})"
        )
    if is_first_epoch and not is_tied(metrics) and not metrics["grad_norm"]:
        raise TrainingFailed(NO_GRADIENT)
