"""The engine's other ways to run an adapter: warm-up, packed requests, step-wise execution and bf16."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from adapterkit.calls import Evaluation, call_of, closest, compare, evaluations, record_calls, unmatched
from adapterkit.contracts.batch import STAGGERED
from adapterkit.contracts.cases import BATCH, Case
from adapterkit.contracts.definition import VERL_OMNI, NotApplicable, Violation, contract
from adapterkit.contracts.mismatches import kind_of, used_branches
from adapterkit.contracts.properties import for_cases, require_same
from adapterkit.contracts.replay import require_same_scores
from adapterkit.contracts.trajectory import trajectory_shape
from adapterkit.contracts.trial import TOLERANCE, Trial
from adapterkit.contracts.wire import arguments_of

if TYPE_CHECKING:
    from adapterkit.hosts.policy import Rollout
    from adapterkit.hosts.vllm.engine import Mode

WARM_UP_SIDE = 512
"""The engine's own, whatever size the recipe trains at."""
STEP_METHODS = ("prepare_encode", "denoise_step", "step_scheduler", "post_decode")
BF16_OUTPUT_TOLERANCE = 0.05
"""Relative error in norm. Two implementations of one model differ by about 0.01 in bf16."""


def declares_stepwise(trial: Trial) -> bool:
    adapter = trial.subject.verl.rollout_adapter
    own = [vars(base) for base in adapter.__mro__ if not base.__module__.startswith(("vllm_omni.", "torch."))]
    written = any(name in body for body in own for name in (*STEP_METHODS, "supports_step_execution"))
    return written and bool(getattr(adapter, "supports_step_execution", False))


@contract(
    "warm-up",
    remedy="When `req.is_dummy_run()`, run the stock pipeline unrecorded, or return an empty DiffusionOutput.",
    after=("rollout-output", "seed-repeats"),
    hosts=VERL_OMNI,
)
@for_cases(Case())
def warm_up(trial: Trial) -> None:
    """The engine's warm-up request raises nothing, and leaves nothing behind.

    It holds text instead of token ids and asks for one step. The engine does not start if it fails.
    """
    trial.roll_out()
    policy = trial.subject.open_policy()
    modes: list[Mode] = ["single", "stepwise"] if declares_stepwise(trial) else ["single"]
    for mode in modes:
        try:
            policy.engine.warm_up(WARM_UP_SIDE, mode)  # type: ignore[attr-defined]
        except Exception as error:
            raise Violation("the warm-up request fails", f"{type(error).__name__}: {error}") from error
    after = Trial(trial.subject, trial.case, policy).rollout
    difference = compare("latents", trial.rollout.latents, after.latents, TOLERANCE)
    require_same(difference, "a rollout depends on the requests before it", trial.subject.rollout_code)


def roll_out_in(trial: Trial, mode: Mode, outputs: int = 1) -> Rollout:
    from adapterkit.hosts.verl_omni import server

    policy: Any = trial.policy
    requests = [server.engine_request(arguments_of(trial, sample)) for sample in range(len(trial.rows))]
    for request in requests:
        request.sampling_params.num_outputs_per_prompt = outputs
    responses = [server.response(output, True) for output in policy.engine.generate(requests, mode)]
    rollout: Rollout = policy.collect(responses, trial.sampling)
    return rollout


def require_same_rollout(trial: Trial, actual: Rollout, message: str) -> None:
    expected, fields = trial.rollout.payload.fields, actual.payload.fields
    pairs = {key: (value, fields.get(key)) for key, value in expected.items()}
    pairs["log_probs"] = trial.rollout.log_probs, actual.log_probs
    for key, (one, other) in pairs.items():
        if (mask := expected.get(f"{key}_mask")) is not None and getattr(other, "shape", None) == getattr(
            one, "shape", 0
        ):
            one, other = one[mask.bool()], other[mask.bool()]
        require_same(compare(key, one, other, 4 * TOLERANCE), message, trial.subject.rollout_code)


@contract(
    "packed-requests",
    remedy="Collate and repeat every field alike, and draw each request's window and noise from its own generator.",
    after=("sde-step", "seed-repeats"),
    hosts=VERL_OMNI,
)
@for_cases(STAGGERED)
def packed_requests(trial: Trial) -> None:
    """Where the adapter declares `supports_request_batch`, a request's result does not depend on its pack.

    Which requests share a pack depends on timing, so such a fault comes and goes.
    """
    if not trial.subject.verl.rollout_adapter.supports_request_batch:
        raise NotApplicable("the adapter does not declare supports_request_batch")
    require_same_rollout(trial, roll_out_in(trial, "packed"), "a request's result depends on its pack")
    with record_calls(trial.policy.rollout_module) as calls:
        roll_out_in(trial, "packed", outputs=2)
    for evaluation in evaluations(calls):
        alike = closest(evaluation, trial.rollout_evaluations, TOLERANCE)
        for difference in unmatched([alike], [evaluation], TOLERANCE):
            if kind_of(difference.name, evaluation) == "text":
                message = "with two outputs for each request, a sample gets a prompt that no request has"
                raise Violation(message, str(difference), trial.subject.rollout_code)


@contract(
    "step-execution",
    remedy="Give prepare_encode, denoise_step, step_scheduler and post_decode the logic of `forward`, or set "
    "`supports_step_execution = False`.",
    after=("sde-step", "seed-repeats", "warm-up", "bf16"),
    hosts=VERL_OMNI,
)
@for_cases(STAGGERED)
def step_execution(trial: Trial) -> None:
    """Where the adapter declares step-wise execution, staggered requests give what separate ones give.

    That mode never calls `forward`, so it is a second copy of the loop, and copies drift.
    """
    if not declares_stepwise(trial):
        raise NotApplicable("the adapter does not declare step-wise execution")
    require_same_rollout(trial, roll_out_in(trial, "stepwise"), "step-wise execution gives another result")
    half = Trial(trial.subject, trial.case, trial.subject.bf16_policy)
    _require_full_precision(half, roll_out_in(half, "stepwise").latents)


def _require_full_precision(trial: Trial, latents: torch.Tensor) -> None:
    if latents.dtype != torch.float32 or torch.equal(latents[:, -1], latents[:, -1].bfloat16().float()):
        raise Violation("under bf16, the stored latents are rounded to bf16", where=trial.subject.rollout_code)


@contract(
    "bf16",
    remedy="Keep the latents in fp32 and cast only the transformer's input. Round the timestep in the same order on "
    "both sides, and replay position ids as integers.",
    after=("replay-transition",),
)
@for_cases(BATCH.but(steps=7, window=(5, 1, 6), prompt_words=(2,)), Case(size=(32, 32), steps=4, noise_level=0.1))
def bf16(trial: Trial) -> None:
    """In bf16, with FSDP's input casts, both sides still make the same calls and score the same step.

    Real runs use bf16, and in fp32 every cast is harmless.
    """
    trial = Trial(trial.subject, trial.case, trial.subject.bf16_policy)
    trajectory_shape.check(trial)
    _require_full_precision(trial, trial.rollout.latents)
    where = trial.subject.training_code("prepare_model_inputs")
    for sample, column in trial.stored_steps():
        replayed = [_rounded(each) for each in trial.replays[column].evaluations]
        for expected in map(_rounded, used_branches(trial, sample, column)):
            actual = closest(expected, replayed, 0)
            for difference in unmatched([expected], [actual], 0):
                raise Violation("in bf16, replay's call is not the rollout's", f"column {column}\n{difference}", where)
            error = (actual.output.float() - expected.output.float()).norm() / expected.output.float().norm()
            if not error < BF16_OUTPUT_TOLERANCE:
                evidence = f"column {column}: relative error {error:.2g}, limit {BF16_OUTPUT_TOLERANCE}"
                raise Violation("in bf16, an input that only training rounds changes the output", evidence, where)
    if len(trial.replays[0].evaluations) == 1:
        require_same_scores(
            trial, _scores_from_rollout_outputs(trial), "in bf16, the stored step is not the scored one"
        )


def _rounded(evaluation: Evaluation) -> Evaluation:
    """Models round their floating inputs themselves, but for positions, which they keep exact."""

    def rounded(name: str, value: Any) -> Any:
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.bfloat16() if is_float and kind_of(name, evaluation) != "positions" else value

    return Evaluation({name: rounded(name, value) for name, value in evaluation.arguments.items()}, evaluation.output)


@torch.no_grad()
def _scores_from_rollout_outputs(trial: Trial) -> torch.Tensor:
    """Replay with the rollout's own predictions, which takes the two transformers' bf16 noise out of the score."""

    def substitute(module: torch.nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        for index, evaluation in enumerate(evaluations([call_of(module, args, kwargs, result)])):
            result[0][index].copy_(closest(_rounded(evaluation), recorded, 0).output)

    recorded = [_rounded(each) for each in trial.rollout_evaluations]
    with trial.policy.module.register_forward_hook(substitute, with_kwargs=True):
        return torch.stack(
            [trial.policy.replay(trial.rollout, column).log_prob for column in range(len(trial.replays))], 1
        )
