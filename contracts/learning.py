"""Gradients reach the weights, and new weights reach the rollout."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from adapterkit.calls import compare, evaluations, record_calls
from adapterkit.contracts.cases import GUIDED, SMALL
from adapterkit.contracts.definition import Violation, contract
from adapterkit.contracts.mismatches import replay_against_rollout
from adapterkit.contracts.properties import for_cases, require_same
from adapterkit.contracts.trial import TOLERANCE, Trial
from adapterkit.hosts.policy import Policy

GUIDED_SMALL = GUIDED.but(size=SMALL.size)
RANK, ALPHA = 4, 12
SCORE_CHANGE = 1e-3
"""How far the weights are nudged, as a change in log-probability: far above fp32 rounding, and still linear."""
SLOPE_TOLERANCE = 0.02


def _with_lora(trial: Trial) -> Trial:
    """The trial on a policy of its own, with a LoRA on each usual target."""
    policy = trial.subject.open_policy()
    policy.add_lora(RANK, ALPHA, policy.model.recipe.lora_targets)
    return Trial(trial.subject, trial.case, policy)


def _lora_weights(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if ".lora_" in name}


def _randomise(module: torch.nn.Module, seed: int, targets: Iterable[str]) -> None:
    """Change each of `targets` by about a third of a freshly initialised layer's size, and the others not at all."""
    generator = torch.Generator().manual_seed(seed)
    endings = tuple(f".{target}" for target in targets)
    for name, weight in _lora_weights(module).items():
        size = 0.3 * RANK / ALPHA * name.partition(".lora_")[0].endswith(endings) if ".lora_B" in name else 1
        weight.data.copy_(torch.randn(weight.shape, generator=generator) * size / weight.shape[1] ** 0.5)


@contract(
    "gradients",
    remedy="Keep both CFG branches, the combination and the mean in the graph: no detach, no_grad or cached output.",
    after=("replay-transition",),
)
@for_cases(GUIDED_SMALL)
def gradients(trial: Trial) -> None:
    """The log-probability's gradient is its true slope, and reaches each LoRA that the stock model's reaches.

    A detached branch or a frozen layer leaves every value right. The last block's text layers may rightly get none.
    """
    trial.roll_out()  # a refused size is tried again as another
    trial = _with_lora(trial)
    module, where = trial.policy.module, trial.subject.training_code("forward_and_sample_previous_step")
    if getattr(module, "_supports_gradient_checkpointing", False):
        # VeRL-Omni's default. Backward then runs each block again, in whatever state the package has left it.
        module.enable_gradient_checkpointing()  # type: ignore[operator]
    _randomise(module, 0, trial.policy.model.recipe.lora_targets)
    trial.policy.sync()
    transition = trial.policy.replay(trial.rollout, 0)
    difference = compare("mean", trial.replays[0].transition.mean, transition.mean, TOLERANCE)
    require_same(difference, "an update sees another transition than scoring does", where)
    for name in ("log_prob", "mean"):
        if not getattr(transition, name).requires_grad:
            raise Violation(f"replay's {name} carries no gradient", where=where)
    transition.log_prob.sum().backward()
    slopes = {weight: weight.grad for weight in module.parameters() if weight.grad is not None}
    learning = _layers_that_learn(trial)
    for name, weight in _lora_weights(module).items():
        if name.partition(".lora_")[0] in learning and not (weight in slopes and slopes[weight].any()):
            raise Violation("a LoRA tensor gets no gradient", name, where)
    measured = _measured_slope(trial, slopes)
    if not abs(measured - 1) < SLOPE_TOLERANCE:
        evidence = f"along the gradient, the log-probability changes {measured:.3f} times as fast as it predicts"
        raise Violation("the gradient is not the slope of the log-probability", evidence, where)


def _layers_that_learn(trial: Trial) -> set[str]:
    stock = trial.subject.stock.pipeline.transformer
    call = trial.replays[0].calls[0]
    arguments = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(stock.device), call.arguments)
    with torch.enable_grad():
        output = torch.stack([each.square().sum() for each in stock(**arguments)[0]]).sum()
    names, weights = zip(*stock.named_parameters(), strict=True)
    found = zip(names, torch.autograd.grad(output, weights, allow_unused=True), strict=True)
    return {name.rpartition(".")[0] for name, slope in found if slope is not None and slope.any()}


@torch.no_grad()
def _measured_slope(trial: Trial, slopes: dict[torch.nn.Parameter, torch.Tensor]) -> float:
    step = SCORE_CHANGE / sum(slope.square().sum().item() for slope in slopes.values())
    scores = []
    for move in (step, -2 * step):
        for weight, slope in slopes.items():
            weight.add_(slope, alpha=move)
        scores.append(trial.policy.replay(trial.rollout, 0).log_prob.sum().item())
    return (scores[0] - scores[1]) / (2 * SCORE_CHANGE)


def _require_lora_in_replay(trial: Trial, policy: Policy) -> None:
    """When the sides differ under a LoRA, it may be replay that leaves it out."""
    with torch.no_grad(), record_calls(policy.module) as calls:
        policy.replay(trial.rollout, 0)
    for index, (base, tuned) in enumerate(zip(trial.replays[0].evaluations, evaluations(calls), strict=False)):
        if torch.equal(base.output, tuned.output):
            where = trial.subject.training_code("forward_and_sample_previous_step")
            raise Violation(
                "replay runs without the LoRA", f"its evaluation {index + 1} gives the base model's output", where
            )


@contract(
    "lora-sync",
    remedy="Give the rollout adapter a `map_lora_update_to_engine(tensors, peft_config)` that renames each layer to "
    "the engine's name for it and keeps alpha. vLLM-Omni often calls `to_out.0` just `to_out`.",
    after=("replay-transition",),
)
@for_cases(GUIDED_SMALL)
def lora_sync(trial: Trial) -> None:
    """A LoRA on each usual target, with alpha unlike rank, reaches the rollout by the host's own route.

    The engine skips a name that it does not know, so sampling stays on the base weights while the loss falls.
    """
    base = trial.replays[0].transition.mean
    policy = _with_lora(trial).policy
    targets = policy.model.recipe.lora_targets

    def problem(seed: int, changed: Iterable[str]) -> str | None:
        _randomise(policy.module, seed, changed)
        policy.sync()
        return next((str(each) for each in replay_against_rollout(Trial(trial.subject, trial.case, policy))), None)

    # The second update shows a rollout that keeps the first.
    if evidence := problem(0, targets) or problem(1, targets):
        _require_lora_in_replay(trial, policy)
        lost = [target for target in targets if problem(2, [target])]
        raise Violation(
            f"the LoRA on {', '.join(lost or targets)} does not reach the rollout", evidence, trial.subject.rollout_code
        )
    with torch.no_grad():
        if torch.equal(policy.replay(trial.rollout, 0).mean, base):
            raise Violation(
                "the LoRA makes no difference to replay: both sides run other weights than training updates"
            )
        if hasattr(policy.module, "disable_adapters") and getattr(policy.module, "_hf_peft_config_loaded", True):
            policy.module.disable_adapters()  # type: ignore[operator]
            difference = compare("mean", base, policy.replay(trial.rollout, 0).mean, TOLERANCE)
            require_same(difference, "with the LoRA switched off, the model is not the base model", None)
