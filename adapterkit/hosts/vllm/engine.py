"""What vLLM-Omni's engine and worker do with a request, without their processes and queues."""

import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import PIL.Image
import torch
from vllm.config import DeviceConfig, LoadConfig, VllmConfig, set_current_vllm_config
from vllm_omni.diffusion import io_support, registry
from vllm_omni.diffusion.data import DiffusionOutput, OmniDiffusionConfig
from vllm_omni.diffusion.distributed import parallel_state
from vllm_omni.diffusion.forward_context import set_forward_context
from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader
from vllm_omni.diffusion.output_formatter import format_diffusion_outputs, normalize_diffusion_postprocess_output
from vllm_omni.diffusion.request import DUMMY_DIFFUSION_REQUEST_ID, OmniDiffusionRequest
from vllm_omni.diffusion.worker.request_batch import DiffusionRequestBatch
from vllm_omni.inputs.data import OmniDiffusionSamplingParams
from vllm_omni.outputs import OmniRequestOutput

from adapterkit.hosts.policy import TransportError
from adapterkit.hosts.vllm import versions
from adapterkit.hosts.vllm.stepwise import run_stepwise

Mode = Literal["single", "packed", "stepwise"]


class Engine:
    def __init__(
        self,
        model_path: Path,
        pipeline_class: type,
        device: str,
        dtype: torch.dtype,
        *,
        tiny: bool = True,
        **switches: Any,
    ) -> None:
        """`tiny` says that the checkpoint is a twin. `switches` are further fields of the engine's config."""
        self.device = torch.device("cuda", torch.cuda.current_device()) if device == "cuda" else torch.device(device)
        self.config = engine_config(model_path, pipeline_class, dtype=dtype, **switches)
        self._vllm_config = VllmConfig(device_config=DeviceConfig(device=self.device.type))
        self._pre_process = registry.get_diffusion_pre_process_func(self.config)
        self._post_process = registry.get_diffusion_post_process_func(self.config)
        sizes = self.config.tf_model_config.to_dict() if tiny else {}
        with self.context(), _transformer_follows_checkpoint(pipeline_class, sizes):
            _start_process_groups(self.device)
            loader = DiffusersPipelineLoader(LoadConfig(use_tqdm_on_load=False), self.config)
            self.pipeline = loader.load_model(self.device.type, "custom_pipeline", pipeline_class, self.device)
        if hasattr(self.pipeline, "set_progress_bar_config"):
            self.pipeline.set_progress_bar_config(disable=True)

    @contextmanager
    def context(self) -> Iterator[None]:
        with (
            set_current_vllm_config(self._vllm_config),
            set_forward_context(vllm_config=self._vllm_config, omni_diffusion_config=self.config),
        ):
            yield

    @contextmanager
    def without_process_groups(self) -> Iterator[None]:
        """For forking ranks: a child cannot leave a group that it inherited, whose threads do not survive the fork."""
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
        try:
            yield
        finally:
            with self.context():
                _start_process_groups(self.device)

    def generate(self, requests: Sequence[OmniDiffusionRequest], mode: Mode = "single") -> list[OmniRequestOutput]:
        prepared = [self.prepare(request) for request in requests]
        return [self.finish(*pair) for pair in zip(prepared, self.execute(prepared, mode), strict=True)]

    def prepare(self, request: OmniDiffusionRequest) -> OmniDiffusionRequest:
        request = self._pre_process(request) if self._pre_process else request
        params = request.sampling_params
        if params.generator is None:
            params.generator = torch.Generator(self.device).manual_seed(params.seed)
        return request

    def execute(self, requests: Sequence[OmniDiffusionRequest], mode: Mode = "single") -> list[DiffusionOutput]:
        with torch.no_grad(), self.context():
            if mode == "stepwise":
                return run_stepwise(self.pipeline, requests)
            batches = [requests] if mode == "packed" else [[request] for request in requests]
            return [output for batch in batches for output in self._forward(batch)]

    def _forward(self, requests: Sequence[OmniDiffusionRequest]) -> list[DiffusionOutput]:
        result = self.pipeline.forward(DiffusionRequestBatch(list(requests)))
        outputs = result if isinstance(result, list) else [result]
        if len(outputs) != len(requests) or not all(isinstance(output, DiffusionOutput) for output in outputs):
            raise TransportError(f"forward must return one DiffusionOutput for each of its {len(requests)} requests")
        for output in outputs:
            if output.error or output.aborted:
                raise TransportError(f"forward reported an error: {output.error or 'the request was aborted'}")
            if output.output is not None and getattr(output, "media", None) is not None:
                raise TransportError("forward returned both `output` and `media`, which the engine refuses")
        return outputs

    def finish(self, request: OmniDiffusionRequest, output: DiffusionOutput) -> OmniRequestOutput:
        params = request.sampling_params
        processed = versions.finished_media(output, self.config, params) or self._post_processed(output, params)
        return format_diffusion_outputs(
            request=request,
            od_config=self.config,
            diffusion_output=output,
            output_data=output.output,
            postprocess_output=normalize_diffusion_postprocess_output(processed),
        )[0]

    def _post_processed(self, output: DiffusionOutput, params: OmniDiffusionSamplingParams) -> Any:
        if output.output is None:
            raise TransportError("the rollout returned no output, which the server takes for an aborted request")
        if not self._post_process:
            return output.output
        accepted = inspect.signature(self._post_process).parameters.values()
        wants_params = any(each.name == "sampling_params" or each.kind is each.VAR_KEYWORD for each in accepted)
        return self._post_process(output.output, **({"sampling_params": params} if wants_params else {}))

    def warm_up(self, side: int, mode: Mode = "single") -> None:
        if request := warm_up_request(self.config, side):
            self.execute([self.prepare(request)], mode)


def engine_config(model_path: Path, pipeline_class: type, **fields: Any) -> OmniDiffusionConfig:
    """The config with which VeRL-Omni's server starts the engine on this pipeline."""
    selection = {"pipeline_class": f"{pipeline_class.__module__}.{pipeline_class.__qualname__}"}
    config = OmniDiffusionConfig(model=str(model_path), enforce_eager=True, custom_pipeline_args=selection, **fields)
    config.enrich_config()
    return config


def warm_up_request(config: OmniDiffusionConfig, side: int) -> OmniDiffusionRequest | None:
    """The request with which the engine starts, if any: text instead of ids, a step or two, and no guidance."""
    name = config.model_class_name
    prompt: dict[str, Any] = {"prompt": "dummy run"}
    takes_image, takes_audio = io_support.supports_multimodal_input(config)
    if takes_image:
        prompt["multi_modal_data"] = {"image": PIL.Image.new(io_support.image_color_format(name), (side, side))}
    frames = io_support.get_dummy_run_num_frames(name, takes_audio)
    params = OmniDiffusionSamplingParams(
        height=side,
        width=side,
        num_inference_steps=versions.installed().warm_up_steps,
        num_frames=frames,
        guidance_scale=0.0,
        extra_args={"cfg_text_scale": 1.0, "cfg_img_scale": 1.0},
    )
    return OmniDiffusionRequest(prompt, params, DUMMY_DIFFUSION_REQUEST_ID) if frames > 0 else None


def _start_process_groups(device: torch.device) -> None:
    """Every rank is an engine of its own: under torchrun, the ranks are vLLM-Omni's data-parallel replicas."""
    if parallel_state.model_parallel_is_initialized():
        return
    joined = torch.distributed.is_initialized()
    size, rank = (torch.distributed.get_world_size(), torch.distributed.get_rank()) if joined else (1, 0)
    if not joined:
        os.environ.update(LOCAL_RANK="0", RANK="0")  # as the engine's worker does, and some adapters read them
        store = torch.distributed.HashStore()  # type: ignore[attr-defined]
        torch.distributed.init_process_group("gloo", store=store, world_size=1, rank=0)
    parallel_state.init_distributed_environment(size, rank, local_rank=device.index or 0, backend="gloo")
    parallel_state.initialize_model_parallel(data_parallel_size=size, backend="gloo")


@contextmanager
def _transformer_follows_checkpoint(pipeline_class: type, config: dict[str, Any]) -> Iterator[None]:
    """Some pipelines build their transformer at full size whatever the config says, so that no twin would load.

    Only sizes are passed on. A port that ignores any other setting of the checkpoint does so here too.
    """
    name = config.get("_class_name", "")
    with ExitStack() as stack:
        for module in {sys.modules[base.__module__] for base in pipeline_class.__mro__}:
            transformer = vars(module).get(name)
            if isinstance(transformer, type) and module.__name__.startswith("vllm_omni."):
                accepted = inspect.signature(transformer).parameters
                sizes = {key: value for key, value in config.items() if key in accepted and _is_size(value)}
                sized = partialmethod(inspect.getattr_static(transformer, "__init__"), **sizes)
                stack.enter_context(patch.object(transformer, "__init__", sized))
        yield


def _is_size(value: Any) -> bool:
    return all(map(_is_size, value)) if isinstance(value, list | tuple) else type(value) is int
