"""What a generated rollout does in the real engine, beyond what its contracts ask."""

import pytest
import torch

from adapterkit import hosts
from adapterkit.contracts.cases import SMALL
from adapterkit.hosts.policy import Setup
from adapterkit.project.discovery import find_packages
from tests.forking import in_fork, run_cli
from tests.scaffold.outcomes import succeeded

pytestmark = pytest.mark.usefixtures("engine")


def open_generated(folder, name, **setup):
    succeeded(run_cli("new", name, "--out", folder / "project"))
    packages = find_packages([folder / "project"])
    hosts.preload(packages, "cpu")
    return hosts.open_policy(Setup(packages[0], folder, **setup))


def window_starts(folder):
    policy = open_generated(folder, "QwenImagePipeline")
    case, starts = SMALL.but(steps=6, window=(2, 0, 5)), []
    for policy.global_steps in range(1, 7):
        rollout = policy.roll_out(case.rows(policy.model.recipe) * 3, [7, 8, 9], case.sampling(policy.model.recipe))
        starts.append(set(rollout.timesteps[:, 0].tolist()))
    return starts


def test_a_group_shares_one_window_which_moves_with_the_training_step(tmp_path):
    starts = in_fork(window_starts, tmp_path)
    assert [len(each) for each in starts] == [1] * 6
    assert len(set.union(*starts)) > 2


def video_shapes(folder):
    from vllm_omni.diffusion import registry
    from vllm_omni.diffusion.models.wan2_2.pipeline_wan2_2 import Wan22Pipeline

    from adapterkit.hosts.vllm.engine import engine_config

    policy, video = open_generated(folder, "WanPipeline"), torch.zeros(1, 3, 5, 16, 32)
    own, other = (
        registry.get_diffusion_post_process_func(engine_config(policy.path, pipeline))(video)
        for pipeline in (policy.rollout_adapter, Wan22Pipeline)
    )
    served = registry.DiffusionModelRegistry._try_load_model_cls("WanPipeline")
    return tuple(own[0].shape), other["payload"]["video"].shape, served is Wan22Pipeline


def test_under_a_name_that_the_engine_has_other_algorithms_keep_their_video_layout(tmp_path):
    assert in_fork(video_shapes, tmp_path) == ((5, 3, 16, 32), (1, 5, 16, 32, 3), True)


def encoder_dtypes(folder):
    """The twin as it is saved, in fp32, which the Qwen-Image port would load as it is."""
    from adapterkit.hosts.vllm.engine import Engine

    policy = open_generated(folder, "QwenImagePipeline")
    encoder = Engine(policy.model.path, policy.rollout_adapter, "cpu", torch.bfloat16).pipeline.text_encoder
    return [{str(tensor.dtype) for tensor in tensors} for tensors in (encoder.parameters(), encoder.buffers())]


def test_an_encoder_that_was_saved_in_fp32_runs_in_bf16_with_exact_rotary_frequencies(tmp_path):
    assert in_fork(encoder_dtypes, tmp_path) == [{"torch.bfloat16"}, {"torch.float32"}]


def refusal_of_parallel_cfg(folder):
    from vllm_omni.diffusion.data import DiffusionParallelConfig

    policy = open_generated(folder, "QwenImagePipeline")
    policy.engine_switches = {"parallel_config": DiffusionParallelConfig(cfg_parallel_size=2)}
    with pytest.raises(ValueError) as refusal:
        policy.rollout_module.eval()
    return str(refusal.value)


def test_cfg_branches_on_two_gpus_are_refused_since_each_would_record_one(tmp_path):
    assert "cfg_parallel_size" in in_fork(refusal_of_parallel_cfg, tmp_path)
