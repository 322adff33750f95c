"""A sample's score depends on that sample alone, however the batch is cut, padded or split over ranks."""

from __future__ import annotations

import itertools

import torch

from adapterkit.calls import compare
from adapterkit.contracts.cases import BATCH
from adapterkit.contracts.condition import condition_tokens
from adapterkit.contracts.definition import VERL_OMNI, NotApplicable, Violation, contract
from adapterkit.contracts.properties import for_cases, require_same
from adapterkit.contracts.refusals import is_refusal
from adapterkit.contracts.trial import TOLERANCE, Trial

# With 18 target and 32 condition tokens, 2 and 5 divide the sum, and 3 and 4 divide only one part.
SP_SIZES = (2, 3, 4, 5)
LARGEST_SP_SIZE = 64
STAGGERED = BATCH.but(prompt_words=(2, 9, 5), steps=5, window=(2, 0, 4))


@contract(
    "batch-independence",
    remedy="Take every per-sample value from that sample's row, and keep padding out of attention.",
    after=("replay-transition",),
)
@for_cases(STAGGERED)
def batch_independence(trial: Trial) -> None:
    """A sample gets the same transition alone, in another order, and among batch mates at other timesteps.

    Training cuts its micro-batches anew, so a sample meets other mates and another padding than in the rollout.
    """
    last = len(trial.rows) - 1
    together = trial.replays[-1].transition
    for samples in ([last], [0], list(range(last, -1, -1))):
        with torch.no_grad():
            apart = trial.policy.replay(trial.rollout, len(trial.replays) - 1, samples)
        for name in ("mean", "log_prob"):
            expected, actual = getattr(together, name)[samples], getattr(apart, name)
            difference = compare(f"samples {samples}, {name}", expected, actual, TOLERANCE)
            message = "a sample's transition depends on its batch mates"
            require_same(difference, message, trial.subject.training_code("prepare_model_inputs"))


def needs_parallel_plan(trial: Trial) -> None:
    if not getattr(trial.policy.module, "_cp_plan", None):
        raise NotApplicable("diffusers cannot run this transformer with sequence parallelism")


def replay_with_sp(trial: Trial, sp_size: int, samples: list[int] | None = None) -> torch.Tensor | None:
    """The mean, with the text padded for `sp_size` ranks, or None if the package refuses that size."""
    trial.replay()  # what is refused on one rank is not refused for its size
    try:
        with torch.no_grad():
            return trial.subject.verl.replay(trial.rollout, 0, samples, sp_size).mean
    except Exception as error:
        if is_refusal(error, trial.subject):
            return None
        raise


@contract(
    "sp-padding",
    remedy="Pass the mask to the transformer, or cut the padding off if it takes none.",
    after=("batch-independence",),
    hosts=VERL_OMNI,
)
@for_cases(BATCH)
def sp_padding(trial: Trial) -> None:
    """Padding the text to a multiple of the sequence-parallel size changes nothing.

    The training engine adds that padding, which the rollout never saw.
    """
    needs_parallel_plan(trial)
    is_compared = False
    for sample, length in enumerate(trial.rollout.payload.fields["prompt_embeds_mask"].sum(1).tolist()):
        padding_sizes = (size for size in range(2, LARGEST_SP_SIZE + 1) if length % size)
        replays = ((size, replay_with_sp(trial, size, [sample])) for size in padding_sizes)
        for sp_size, padded in itertools.islice(((size, mean) for size, mean in replays if mean is not None), 2):
            difference = compare(
                f"sp_size {sp_size}, mean", trial.replays[0].transition.mean[sample], padded[0], TOLERANCE
            )
            where = trial.subject.training_code("prepare_model_inputs")
            require_same(difference, "sequence-parallel padding changes the transition", where)
            is_compared = True
    if not is_compared:
        raise NotApplicable("the package refuses every sequence-parallel size that pads the text")


@contract(
    "sp-alignment",
    remedy="In inject_condition, raise ValueError when (target tokens + condition tokens) % sp_size is not 0.",
    after=("replay-parity",),
    hosts=VERL_OMNI,
)
@for_cases(BATCH)
def sp_alignment(trial: Trial) -> None:
    """Training rejects exactly the token counts that do not divide by the sequence-parallel size.

    Ranks split the joined sequence evenly. Padding it would change attention and positions, so it must be refused.
    """
    tokens, where = len(condition_tokens(trial)), trial.subject.training_code("inject_condition")
    text = trial.rollout.payload.fields["prompt_embeds_mask"].sum(1)
    for sp_size in SP_SIZES:
        rejected, evidence = replay_with_sp(trial, sp_size) is None, f"{tokens} tokens, sp_size {sp_size}"
        # Text of one fixed length goes unmasked, so that it too has to divide.
        text_is_an_excuse = len(text.unique()) == 1 and text[0] % sp_size
        if tokens % sp_size and not rejected:
            raise Violation("training accepts a token count that does not divide", evidence, where)
        if rejected and not tokens % sp_size and not text_is_an_excuse:
            raise Violation("training rejects a token count that divides", evidence, where)
