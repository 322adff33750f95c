"""Our server and batching against VeRL-Omni's own, on one real rollout."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from adapterkit import hosts
from adapterkit.contracts.cases import BATCH
from adapterkit.hosts.policy import Setup
from adapterkit.hosts.verl_omni import embedded
from adapterkit.project.discovery import find_packages
from tests.corpus.edits import write_package
from tests.forking import in_fork

pytestmark = pytest.mark.skipif(embedded.is_installed() or not find_spec("verl_omni"), reason="needs real VeRL-Omni")


def compare_with_upstream(folder):
    packages = find_packages([write_package(folder, [])])
    hosts.preload(packages, "cpu")
    from qwen_vl_utils import fetch_image
    from torchvision.transforms import PILToTensor
    from verl.utils import tensordict_utils as tu
    from verl_omni.agent_loop.diffusion_agent_loop import _pad_prompt_extra_field
    from verl_omni.workers.engine.fsdp.diffusers_impl import DiffusersFSDPEngine as Engine
    from verl_omni.workers.rollout.vllm_rollout.vllm_omni_async_server import vLLMOmniHttpServer
    from verl_omni.workers.utils.padding import embeds_padding_2_no_padding

    from adapterkit.hosts.verl_omni import server

    policy = hosts.open_policy(Setup(packages[0], folder))
    sampling = BATCH.sampling(policy.model.recipe)
    upstream = object.__new__(vLLMOmniHttpServer)
    engine = SimpleNamespace(default_sampling_params_list=[None])
    vars(upstream).update(_ar_mode=False, global_steps=1, _to_tensor=PILToTensor(), engine=engine)
    ours, theirs = [], []
    for row in BATCH.rows(policy.model.recipe):
        sent = policy.agent.request(row, policy.sampling_params(sampling, 0))
        request = server.engine_request(sent)
        prompt, [params] = upstream._preprocess_input(
            sent["prompt_ids"],
            sent["sampling_params"],
            {"image": sent["image_data"]},
            None,
            sent["negative_prompt_ids"],
        )
        assert request == type(request)(prompt, params, request.request_id)
        [output] = policy.engine.generate([request])
        ours.append(server.response(output, True))
        theirs.append(upstream._process_output(output, params, sent["sampling_params"]))
        assert torch.equal(ours[-1].diffusion_output, theirs[-1].diffusion_output)
        assert torch.equal(ours[-1].log_probs, theirs[-1].log_probs)
        assert ours[-1].extra_fields.keys() == theirs[-1].extra_fields.keys() - {"global_steps"}

    for size in [(512, 384), (1024, 768), (30, 20), (42, 70), (5000, 4000)]:
        assert policy.agent.delivered_size(size) == fetch_image({"image": Image.new("1", size)}).size

    micro_batch = policy.micro_batch(policy.collect(ours, sampling), sp_size=4)
    names = [f"{side}prompt_embeds{part}" for side in ("", "negative_") for part in ("", "_mask")]
    padded = {
        name: torch.stack([_pad_prompt_extra_field(name, r.extra_fields[name], 512) for r in theirs]) for name in names
    }
    nested = embeds_padding_2_no_padding(tu.get_tensordict(padded))
    expected = [
        tensor
        for embeds, mask in (names[:2], names[2:])
        for tensor in Engine._pad_embeds_for_sp(*Engine._unpad_nested_embeds(nested[embeds], nested[mask]), 4)
    ]
    torch.testing.assert_close(micro_batch.embeddings(), expected, rtol=0, atol=0)
    assert tu.get(micro_batch.data, "img_shapes") == [each.extra_fields["img_shapes"] for each in theirs]


def test_requests_responses_and_micro_batches_are_upstreams(engine, tmp_path):
    in_fork(compare_with_upstream, tmp_path)
