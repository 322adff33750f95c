"""vLLM-Omni's step-wise execution, in which a request joins a batch that is already running."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from vllm_omni.diffusion.data import DiffusionOutput
from vllm_omni.diffusion.request import OmniDiffusionRequest


def run_stepwise(pipeline: Any, requests: Sequence[OmniDiffusionRequest]) -> list[DiffusionOutput]:
    """Admit one request before each step, so that batch mates stand at different timesteps."""
    from vllm_omni.diffusion.worker.input_batch import InputBatch
    from vllm_omni.diffusion.worker.utils import StepRequestState

    waiting = deque(StepRequestState(each.request_id, each.sampling_params, each.prompt) for each in requests)
    running: list[StepRequestState] = []
    outputs: dict[str, DiffusionOutput] = {}
    while waiting or running:
        if waiting:
            running.append(waiting.popleft())
            pipeline.prepare_encode(running[-1])
        prediction = pipeline.denoise_step(InputBatch.make_batch(running), states=running)
        for state, rows in zip(running, prediction.split([len(state.latents) for state in running]), strict=True):
            pipeline.step_scheduler(state, rows)
            if state.denoise_completed:
                outputs[state.request_id] = pipeline.post_decode(state)
        running = [state for state in running if not state.denoise_completed]
    return [outputs[request.request_id] for request in requests]
