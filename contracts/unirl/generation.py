"""What `generate` starts from, and what it hands back."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import torch

from adapterkit.calls import compare
from adapterkit.contracts.cases import WIDE, Case
from adapterkit.contracts.definition import NotApplicable, Violation, contract
from adapterkit.contracts.properties import for_cases, require_same
from adapterkit.contracts.refusals import is_refusal
from adapterkit.contracts.trial import Trial
from adapterkit.contracts.unirl import UNIRL
from adapterkit.contracts.unirl.probes import batch_difference, diffusion_probe, probe_of

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject


@contract(
    "latent-shape",
    remedy="Return the shape of one sample's latent from the classmethod `latent_shape`, height before width.",
    after=("shared-module",),
    hosts=UNIRL,
)
@for_cases(Case(), Case(size=WIDE, image_size=WIDE), shrinks=False)
def latent_shape(trial: Trial) -> None:
    """`latent_shape` is the shape of the latents that `generate` denoises.

    The trainer draws the starting noise in that shape. Without it, the seed and `init_same_noise` silently do nothing.
    """
    policy, case = diffusion_probe(trial.subject).policy, trial.case
    where = getattr(policy.runtime.classes.pipeline, "latent_shape", None)
    if where is None:
        raise Violation("the pipeline has no `latent_shape`", where=policy.runtime.classes.pipeline)
    params = policy.params(trial.sampling)
    if params.init_noise_latent_shape is None:
        raise Violation("`latent_shape` raises NotImplementedError, and so the trainer ignores it", where=where)
    declared, params.init_noise_latent_shape = tuple(params.init_noise_latent_shape), None
    if case.size[0] < case.size[1] and len(declared) > 2 and declared[-2] > declared[-1]:
        raise Violation("`latent_shape` swaps the height and the width", f"{declared} for {case}", where)
    try:
        part = policy.runtime.generate(policy.request(trial.rows, params), trial.subject.seed).parts[-1]
    except Exception as error:
        if is_refusal(error, trial.subject):
            raise
        raise NotApplicable(f"`generate` fails for another reason, which `rollout-output` reports: {error}") from error
    if declared != (used := tuple(part.segment.latents.shape[2:])):
        raise Violation("`latent_shape` is not what `generate` uses", f"{declared}, not {used}, for {case}", where)


@contract(
    "initial-noise",
    remedy="Start `diffuse` from `NoiseRecipe.from_sample(sample).resolve()`.",
    after=("rollout-output",),
    hosts=UNIRL,
)
def initial_noise(subject: Subject) -> None:
    """The first latent is, bit for bit, the one that the trainer's noise recipe describes.

    Every engine rebuilds it from that recipe, and evaluation relies on it to compare checkpoints on equal noise.
    """
    from unirl.types.noise_recipe import NoiseRecipe

    probe = diffusion_probe(subject)
    request = probe.request()
    expected = NoiseRecipe.from_sample(request).resolve()
    if expected is None:
        raise NotApplicable("without `latent_shape` the trainer has no noise recipe")
    difference = compare("x_T", expected, probe.generate(request).parts[-1].segment.latents_at(0), 0)
    require_same(difference, "the rollout does not start from the trainer's noise", probe.runtime.pipeline.generate)


@contract(
    "sibling-noise",
    remedy="Leave the step noise to the strategy, or seed a generator from each sample's own id.",
    after=("initial-noise", "seed-diversity"),
    hosts=UNIRL,
)
def sibling_noise(subject: Subject) -> None:
    """Samples with one starting noise still part at the first SDE step, within a batch and across batches.

    Otherwise a group holds one image many times over, and every advantage is 0.
    """
    from unirl.types.segments.latent import LatentSegment

    probe = diffusion_probe(subject)
    segment, where = probe.part(group_size=2, init_same_noise=True).segment, probe.runtime.stage.diffuse
    start, after = segment.latents_at(0), segment.latents_at(1)
    if not torch.equal(start[0], start[1]):
        raise Violation("with `init_same_noise`, the samples of a prompt start apart", where=where)
    if torch.allclose(after[0], after[1], atol=1e-4):
        raise Violation("the samples of a prompt get the same step noise", where=where)
    later = probe.request(group_size=2, seed=subject.seed + 1)
    later.parts[-1].segment = LatentSegment(initial_latents=start)
    if torch.equal(probe.runtime.generate(later, subject.seed + 1).parts[-1].segment.latents_at(1), after):
        raise Violation("every batch gets the same step noise", where=where)


@contract(
    "segment-complete",
    remedy="Store the steps in `compute_trajectory_positions(sde_indices, T)` and step T, under their step numbers.",
    after=("rollout-output",),
    hosts=UNIRL,
)
def segment_complete(subject: Subject) -> None:
    """The segment holds both ends of each SDE step and the last latent, and scores the SDE steps alone.

    UniRL's schedulers pick steps that are not neighbours, and none at all for evaluation and DiffusionNFT.
    """
    probe = diffusion_probe(subject)
    where, last = probe.runtime.stage.diffuse, probe.case.steps
    for steps in ([0, 2], [1], []):
        segment = probe.part(sde_indices=steps).segment
        indices = segment.indices.tolist()
        evidence = f"sde_indices {steps} of {last} steps: indices {indices}, {segment.latents.shape[1]} latents"
        if (
            not {*steps, *(step + 1 for step in steps), last} <= set(indices)
            or len(indices) != segment.latents.shape[1]
        ):
            raise Violation("the segment lacks a latent", evidence, where)
        recorded = [] if segment.sde_indices is None else segment.sde_indices.tolist()
        scores = None if segment.sde_logp is None else tuple(segment.sde_logp.shape)
        if recorded != steps or scores != ((2, len(steps)) if steps else None):
            evidence = f"asked for {steps}: sde_indices {recorded}, sde_logp of shape {scores}"
            raise Violation("the segment does not score exactly the SDE steps", evidence, where)


@contract(
    "generate-frontier",
    remedy="Read the prompts from `sample.conditioning()`, and return `sample.with_filled_frontier(...)`.",
    after=("rollout-output",),
    hosts=UNIRL,
)
def generate_frontier(subject: Subject) -> None:
    """`generate` fills the last Part with one output for each row, from that row's prompt, and changes no other Part.

    Advantages are taken over neighbouring rows, and rewards find each row's prompt by its id.
    """
    probe = probe_of(subject)
    request, where = probe.request(group_size=2), probe.runtime.pipeline.generate
    before = copy.deepcopy(request.parts)
    *inputs, part = probe.generate(request).parts
    require_same(batch_difference("parts", before[:-1], inputs, 0), "`generate` changes an earlier Part", where)
    require_same(compare("sample_ids", before[-1].sample_ids, part.sample_ids, 0), "`generate` changes the ids", where)
    if not part.primitives or part.segment is None or part.segment.batch_size != part.batch_size:
        raise Violation("`generate` does not give each row an output and a segment", where=where)
    alone = probe.part()
    for row in range(part.batch_size):
        difference = batch_difference("conditions", alone.select([row // 2]).conditions, part.select([row]).conditions)
        require_same(difference, "a row is conditioned on another row's prompt", where)
