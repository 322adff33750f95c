"""Our in-process engine beside vLLM-Omni's own, on whichever release is installed."""

import pytest
import torch

from adapterkit.reference_models.twins.build import write_twin
from tests.forking import in_fork

pytestmark = pytest.mark.usefixtures("engine")


def both_engines(folder, family):
    """Ours, and the real one's front half: it makes requests and formats outputs, but has no workers."""
    from vllm_omni.diffusion import diffusion_engine, registry

    from adapterkit.hosts.vllm.engine import Engine

    write_twin(family, folder / "twin")
    ours = Engine(folder / "twin", registry.DiffusionModelRegistry._try_load_model_cls(family), "cpu", torch.float32)
    real = object.__new__(diffusion_engine.DiffusionEngine)
    real.od_config = ours.config
    real._init_process_hooks(ours.config)
    return ours, real


def warm_up_requests(folder, family):
    from vllm_omni.diffusion.data import DiffusionOutput

    from adapterkit.hosts.vllm.engine import warm_up_request

    ours, real = both_engines(folder, family)
    requests = [warm_up_request(ours.config, 512)]
    real.add_req_and_wait_for_response = lambda request: requests.append(request) or DiffusionOutput()
    real._dummy_run()
    return [(each.request_id, each.prompt, vars(each.sampling_params) | {"seed": "drawn"}) for each in requests]


@pytest.mark.parametrize("family", ["QwenImageEditPlusPipeline", "WanPipeline"])
def test_the_warm_up_request_is_the_real_one(tmp_path, family):
    ours, real = in_fork(warm_up_requests, tmp_path, family)
    assert ours == real


def finished_videos(folder):
    from vllm_omni.diffusion.request import OmniDiffusionRequest
    from vllm_omni.diffusion.worker.diffusion_model_runner import DiffusionModelRunner
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    ours, real = both_engines(folder, "WanPipeline")
    params = OmniDiffusionSamplingParams(height=32, width=32, num_frames=5, num_inference_steps=2, seed=0)
    request = ours.prepare(OmniDiffusionRequest({"prompt": "a red cat"}, params, "request"))
    [output] = ours.execute([request])
    finished = ours.finish(request, output)
    if for_transport := getattr(DiffusionModelRunner, "_prepare_output_for_transport", None):
        output = for_transport(real, output, params)
    return [each.images[0].tolist() for each in (finished, *real.postprocess_output(request, output))]


def test_a_video_is_finished_as_the_real_engine_does(tmp_path):
    ours, real = in_fork(finished_videos, tmp_path)
    assert ours == real


def received_by_a_post_processor_of_any_keywords(folder):
    from vllm_omni.diffusion.data import DiffusionOutput

    from adapterkit.hosts.vllm.engine import warm_up_request

    ours, _ = both_engines(folder, "WanPipeline")
    received = []
    ours._post_process = lambda video, **keywords: received.extend(keywords) or video
    ours.finish(warm_up_request(ours.config, 32), DiffusionOutput(torch.zeros(1, 3, 1, 32, 32)))
    return received


def test_a_post_processor_that_takes_any_keyword_gets_the_sampling_params(tmp_path):
    assert in_fork(received_by_a_post_processor_of_any_keywords, tmp_path) == ["sampling_params"]
