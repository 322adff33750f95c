"""Sequence parallelism on two real ranks."""

from __future__ import annotations

import multiprocessing
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from adapterkit.calls import compare
from adapterkit.contracts.batch import needs_parallel_plan, replay_with_sp
from adapterkit.contracts.cases import BATCH
from adapterkit.contracts.definition import VERL_OMNI, NotApplicable, Violation, contract
from adapterkit.contracts.properties import for_cases, require_same
from adapterkit.contracts.trial import TOLERANCE, Trial
from adapterkit.hosts.verl_omni.embedded import ulysses_mask
from adapterkit.hosts.vllm import versions

RANKS = 2
GRADIENT_TOLERANCE = 1e-3
"""Relative to the largest gradient. Gradients of a log-probability are small differences of fp32 sums."""


@contract(
    "sequence-parallel",
    remedy="With diffusers before 0.40, VeRL-Omni mends Qwen-Image's mask only for its own architecture names: call "
    "verl_omni.models.diffusers.qwen_image.apply_qwen_image_ulysses_mask_fix for yours.",
    after=("sp-padding", "sp-alignment"),
    hosts=VERL_OMNI,
)
@for_cases(BATCH)
def sequence_parallel(trial: Trial) -> None:
    """Two ranks under Ulysses give one rank's transition and gradients, on prompts of unequal length.

    Each rank holds a slice of the text and of the image, and a mask that is not sliced alike hides the wrong tokens.
    """
    if trial.subject.setup.device != "cpu":
        raise NotApplicable("the two ranks run on the CPU")
    needs_parallel_plan(trial)
    if versions.diffusers_builds_joint_mask() and ulysses_mask.is_forced_on(trial.policy.model.architecture):
        raise NotApplicable("VeRL-Omni patches this architecture's mask in a way that the installed diffusers refuses")
    if replay_with_sp(trial, RANKS) is None:
        raise NotApplicable(f"the package refuses sp_size {RANKS} for this case")
    folder = Path(tempfile.mkdtemp(dir=trial.subject.setup.workdir))
    fork = multiprocessing.get_context("fork")
    with trial.subject.verl.engine.without_process_groups():
        ranks = [fork.Process(target=_run_rank, args=(trial, rank, folder)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    if any(process.exitcode for process in ranks):
        errors = "\n".join(sorted({file.read_text() for file in folder.glob("*.error")}))
        raise Violation(f"replay fails on {RANKS} ranks", errors)
    one, two = torch.load(folder / "results", weights_only=True)
    for name, tolerance in (("mean", TOLERANCE), ("gradient", GRADIENT_TOLERANCE)):
        difference = compare(name, one[name], two[name], tolerance)
        require_same(difference, f"the {name} on {RANKS} ranks is not that on one", trial.subject.verl.training_adapter)


def _run_rank(trial: Trial, rank: int, folder: Path) -> None:
    from diffusers import ContextParallelConfig

    module = trial.subject.verl.module

    def replay(sp_size: int) -> dict[str, torch.Tensor]:
        module.zero_grad()
        transition = trial.subject.verl.replay(trial.rollout, 0, sp_size=sp_size)
        transition.log_prob.sum().backward()
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in module.parameters()]
        return {"mean": transition.mean.detach(), "gradient": torch.cat([each.flatten() for each in gradients])}

    try:
        dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), world_size=RANKS, rank=rank)
        one = replay(1)
        mesh = init_device_mesh("cpu", (1, RANKS), mesh_dim_names=("ring", "ulysses"))
        module.set_attention_backend("native")  # type: ignore[operator]
        module.enable_parallelism(config=ContextParallelConfig(ulysses_degree=RANKS, mesh=mesh))  # type: ignore[operator]
        two = replay(RANKS)
        dist.all_reduce(two["gradient"])
        if rank == 0:
            torch.save((one, two), folder / "results")
    except Exception as error:
        (folder / f"{rank}.error").write_text("".join(traceback.format_exception(error, limit=-2, chain=False)))
        raise SystemExit(1) from None
