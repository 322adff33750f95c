"""Calls that either host can answer. Each scenario yields labelled calls, and imports `verl*` only when it runs.

To record real VeRL-Omni's answers again, where it is installed: python -m tests.hosts.verl_omni.embedded.scenarios
"""

import asyncio
import dataclasses
import inspect
import itertools
import json
import shutil
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel
from tensordict import NonTensorData, NonTensorStack, TensorDict

from adapterkit.hosts.verl_omni.embedded.offers import OFFERS
from adapterkit.reference_models.twins.stored import write_family

RECORDED = Path(__file__).with_name("recorded.json")
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def answers():
    """By label: what each call returns, as plain data, or the type of what it raises."""

    def answer(call):
        try:
            return plain(call())
        except Exception as error:
            return f"raises {type(error).__name__}"

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "checkpoint")
        write_family("QwenImageEditPlusPipeline", checkpoint)
        return {
            f"{name}: {label}": answer(call) for name, calls in SCENARIOS.items() for label, call in calls(checkpoint)
        }


def plain(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return [f"{value.dtype} {list(value.shape)}", *value.flatten().tolist()]
    if isinstance(value, NonTensorData | NonTensorStack):
        return {type(value).__name__: plain(value.tolist())}
    if isinstance(value, TensorDict):
        return {"batch_size": list(value.batch_size), **{key: plain(value.get(key)) for key in sorted(value.keys())}}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, BaseModel) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        return {key: plain(item) for key, item in vars(value).items() if item is not None}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Image.Image):
        return f"image {value.size}"
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return getattr(value, "__name__", type(value).__name__)


def numbers(*shape, start=0):
    return torch.arange(start, start + np.prod(shape), dtype=torch.float32).sin().reshape(shape)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@scenario
def signatures(_):
    def describe(function):
        parameters = inspect.signature(function).parameters.values()
        shown = (each.replace(annotation=each.empty) for each in parameters)
        return ", ".join(f"{'*' * (each.kind is each.KEYWORD_ONLY)}{each}" for each in shown)

    def methods(cls):
        names = [name for name in vars(cls) if not name.startswith(("_", "model_")) and callable(getattr(cls, name))]
        return {name: describe(getattr(cls, name)) for name in sorted(names)}

    for module, offer in OFFERS.items():
        for name in offer.names:
            value = getattr(import_module(module), name)
            if callable(value):
                yield f"{module}.{name}", partial(methods if isinstance(value, type) else describe, value)


@scenario
def scheduler(_):
    from verl_omni.pipelines.schedulers import FlowMatchSDEDiscreteScheduler
    from verl_omni.pipelines.schedulers.flow_match_sde import FlowMatchSDEDiscreteSchedulerOutput

    def build(**schedule):
        built = FlowMatchSDEDiscreteScheduler(shift=3.0)
        built.set_timesteps(**(schedule or {"num_inference_steps": 3}))
        return built

    x, v = numbers(2, 1, 2), numbers(2, 1, 2, start=7)

    def roll_out(generator, **options):
        built, sample, steps = build(), x, []
        for timestep in built.timesteps[:2]:
            steps.append(built.step(v, timestep, sample, generator=generator(), return_dict=False, **options))
            sample = steps[-1][0]
        return steps

    def replay(built, order=(1, 0), **options):
        velocity = v.clone().requires_grad_()
        timesteps = built.timesteps[list(order)]
        result = built.sample_previous_step(x, velocity, timesteps, prev_sample=x / 2, return_sqrt_dt=True, **options)
        return result, torch.autograd.grad(result[1].sum(), velocity)

    for kind in ("sde", "cps", "dance_sde"):
        for name, noise in {"one level": 0.7, "a level each": torch.tensor([0.3, 0.9]).view(2, 1, 1)}.items():
            options = {"sde_type": kind, "noise_level": noise}
            yield f"{kind} rollout, {name}", partial(roll_out, lambda: seeded(1), **options)
            yield f"{kind} replay, {name}", partial(replay, build(), **options)
        yield (
            f"{kind} without noise",
            partial(roll_out, lambda: None, sde_type=kind, noise_level=0, return_logprobs=False),
        )
        yield f"{kind} unnormalised", partial(replay, build(), sde_type=kind, include_logprob_normalizer=False)
    yield "a generator each", partial(roll_out, lambda: [seeded(1), seeded(2)])
    yield "a repeated timestep", partial(replay, build(sigmas=[1.0, 0.5, 0.5, 0.2]))

    started = build()
    output = started.step(v, started.timesteps[0], x.bfloat16(), prev_sample=v.bfloat16())
    yield "output", lambda: (type(output) is FlowMatchSDEDiscreteSchedulerOutput, output)
    yield "shared sqrt_dt", lambda: started.sample_previous_step(x, v, prev_sample=x, return_sqrt_dt=True)
    yield "integer timestep", lambda: build().step(v, 1, x)
    yield "bf16 prediction", lambda: build().step(v.bfloat16(), 1000.0, x)
    yield "bf16 sample", lambda: started.sample_previous_step(x.bfloat16(), v)
    yield "bf16 next sample", lambda: started.sample_previous_step(x, v, prev_sample=x.bfloat16())
    yield "unknown type", lambda: started.sample_previous_step(x, v, sde_type="ode")
    yield "per-token timesteps", lambda: started.sample_previous_step(x, v, per_token_timesteps=x)
    yield "timestep off the schedule", lambda: started.sample_previous_step(x, v, torch.tensor([1.5, 2.5]))


@scenario
def tensordicts(_):
    from verl.utils import tensordict_utils as tu

    def batch():
        return tu.get_tensordict(
            {"x": numbers(2), "rows": [[1, 2], [3]], "array": np.array(["a", "b"], object)}, {"n": 4}
        )

    def after(change, *args, **kwargs):
        changed = batch()
        return change(changed, *args, **kwargs), changed

    for key in ("x", "rows", "n", "absent"):
        yield f"get {key}", partial(tu.get, batch(), key, "default")
        yield f"get_non_tensor_data {key}", partial(tu.get_non_tensor_data, batch(), key, "default")
        yield f"pop {key}", partial(after, tu.pop, key, "default")
    yield "unwrap", lambda: [tu.unwrap_non_tensor_data(value) for value in (NonTensorData(1), 2)]
    yield "assign", partial(after, tu.assign_non_tensor, a=[1, 2], b=(1, 2), c=NonTensorData([5]))
    yield "assign data", partial(after, tu.assign_non_tensor_data, "a", [1, 2, 3])
    yield "assign stack", partial(after, tu.assign_non_tensor_stack, "a", [[(1, 2)], [(3, 4)]])
    yield "assign a short stack", partial(after, tu.assign_non_tensor_stack, "a", [1, 2, 3])
    yield "assign to a dict", partial(tu.assign_non_tensor, {}, a=1)
    yield "shared values only", partial(tu.get_tensordict, {}, {"n": 1})
    yield "uneven columns", partial(tu.get_tensordict, {"a": [1], "b": numbers(2)})
    yield "a list of tensors", partial(tu.get_tensordict, {"a": [numbers(2)]})
    yield "a scalar column", partial(tu.get_tensordict, {"a": 1})
    yield "a key twice", partial(tu.get_tensordict, {"a": [1]}, {"a": 1})


@scenario
def requests(_):
    from verl_omni.pipelines.utils import ImageGenerationRequest

    places = {
        "images": ("a", "b"),
        "image": "c",
        "multi_modal_data": {"image": ["d"]},
        "extra_args": {"multi_modal_data": {"image": "e"}},
        "additional_information": {"condition_images": ["f"]},
    }
    payloads = [{"prompt_token_ids": [1], **dict(list(places.items())[first:])} for first in range(len(places) + 1)]
    payloads += [
        {},
        {"prompt": "", "prompt_token_ids": [1], "negative_prompt": "no", "images": [], "image": "c"},
        {"prompt": "p", "multi_modal_data": "text", "metadata": "text", "extra_info": {"a": 1}},
        {"prompt": "p", "extra_info": {"a": 1}, "additional_information": {"b": 2}},
    ]
    for payload in payloads:
        yield str(payload), partial(ImageGenerationRequest.from_request_payload, payload)


@scenario
def adapters(_):
    from verl.utils.device import get_device_name
    from verl_omni.pipelines import utils
    from verl_omni.pipelines.model_base import DiffusionI2IModelBase, DiffusionModelBase, VllmOmniPipelineBase

    @DiffusionModelBase.register("Text", algorithm="flow_grpo")
    class Text(DiffusionModelBase):
        build_scheduler = classmethod(lambda cls, config: config.architecture)
        set_timesteps = classmethod(
            lambda cls, scheduler, config, device: scheduler.append(device == get_device_name())
        )
        forward_and_sample_previous_step = classmethod(lambda cls, *arguments: arguments[3:])

        @classmethod
        def prepare_model_inputs(cls, module, config, latents, *others):
            return {"hidden_states": latents, "others": [*others[:5], others[6]]}, {"hidden_states": -latents}

    @DiffusionModelBase.register("Edit", algorithm="flow_grpo")
    class Edit(DiffusionI2IModelBase, Text):
        prepare_condition = classmethod(lambda cls, batch, latents, step: batch["condition"])

    def config(architecture, external_lib=None):
        return SimpleNamespace(architecture=architecture, algorithm="flow_grpo", external_lib=external_lib)

    def module(hidden_states, others=None):
        return (hidden_states * 2,)

    def predict(architecture, condition):
        batch, settings = {"condition": condition}, config(architecture)
        inputs = utils.prepare_model_inputs(module, settings, numbers(1, 2, 1).bfloat16(), 1, 2, 3, 4, 5, batch, 6)
        return utils.forward(module, settings, *inputs), inputs

    conditions = {
        "tokens": {"image_latents": numbers(1, 3, 1)},
        "none": None,
        "empty": {},
        "a list": [1],
        "another key": {"tokens": 1},
        "another batch size": {"image_latents": numbers(2, 3, 1)},
        "4-D": {"image_latents": numbers(1, 3, 1, 1)},
    }
    for name, condition in conditions.items():
        yield f"condition: {name}", partial(predict, "Edit", condition)
    yield "no condition asked for", partial(predict, "Text", None)
    x = {"hidden_states": numbers(1, 3, 1)}
    yield "reserved key", partial(Edit.inject_condition, {**x, "image_latents": 1}, None, conditions["tokens"])
    yield "one branch", partial(Edit.inject_condition, dict(x), None, conditions["tokens"])
    yield "nothing to inject", partial(Edit.inject_condition, dict(x), None, None)
    for lengths in [(None, None), (None, 2), (1, 2), (4, 4)]:
        yield f"crop {lengths}", partial(Edit.forward, module, None, *({**x, "_target_seq_len": n} for n in lengths))

    calls = []
    yield "set_timesteps", lambda: (utils.set_timesteps(calls, config("Text")), calls)
    yield "build_scheduler", partial(utils.build_scheduler, config("Edit"))
    yield "step", partial(utils.forward_and_sample_previous_step, module, None, config("Text"), 1, 2, 3, 4)
    yield "unregistered", partial(DiffusionModelBase.get_class, config("Other"))
    yield "external_lib", partial(DiffusionModelBase.get_class, config("Text", "no_such_module"))
    yield "peek", lambda: [DiffusionModelBase.peek_class("Text", name) for name in ("flow_grpo", "dpo")]
    yield "abstract", lambda: sorted(DiffusionI2IModelBase.__abstractmethods__)
    yield "default condition", partial(DiffusionI2IModelBase.prepare_condition, {}, None, 0)

    batching = VllmOmniPipelineBase.register("Text", "flow_grpo")(
        type("Batching", (), {"supports_request_batch": True})
    )
    heir = VllmOmniPipelineBase.register("Edit", "flow_grpo")(type("Heir", (batching,), {"__module__": "package"}))
    yield "batching", lambda: (batching.supports_request_batch, heir.supports_request_batch)
    for name in ("Edit", "Other"):
        yield f"rollout class {name}", partial(VllmOmniPipelineBase.get_class, name, "flow_grpo")
        yield f"rollout path {name}", partial(VllmOmniPipelineBase.get_pipeline_path, name, "flow_grpo")


@scenario
def ulysses_mask(_):
    from diffusers import QwenImageTransformer2DModel as Transformer
    from verl_omni.models.diffusers.qwen_image import apply_qwen_image_ulysses_mask_fix
    from verl_omni.pipelines.model_base import DiffusionModelBase

    def received(patch, ranks):
        Transformer.forward = lambda self, hidden_states, **kwargs: dict(sorted(kwargs.items()))
        patch()
        patch()
        context = SimpleNamespace(context_parallel_config=SimpleNamespace(ulysses_degree=ranks))
        model, mask = SimpleNamespace(_parallel_config=ranks and context), torch.tensor([[True, True, False, False]])
        return Transformer.forward(model, numbers(1, 2, 1), encoder_hidden_states_mask=mask, timestep=1)

    for ranks in (None, 1, 2):
        yield f"{ranks} ranks", partial(received, apply_qwen_image_ulysses_mask_fix, ranks)
    for name in ("QwenImagePipeline", "QwenImageEditPlusPipeline", "MyEditPipeline"):
        DiffusionModelBase.register(name, "masked")(DiffusionModelBase)
        config = SimpleNamespace(architecture=name, algorithm="masked", external_lib=None)
        yield name, partial(received, partial(DiffusionModelBase.get_class, config), 2)


def output_fields(output):
    return {name: value for name, value in vars(output).items() if name.startswith(("output", "trajectory", "to_cpu"))}


@scenario
def envelope(_):
    from verl_omni.pipelines.diffusion_rollout_output import (
        rollout_output,
        with_rollout_data,
        wrap_rollout_postprocessor,
    )
    from vllm_omni.diffusion.data import DiffusionOutput

    full = rollout_output(
        media=1, media_key="video", trajectory_latents=2, trajectory_log_probs=3, rl={"a": 4}, metadata={"b": 5, "c": 6}
    )
    bases = {"full": full, "bare": DiffusionOutput(output=1), "no media": DiffusionOutput(output={"payload": {"x": 1}})}

    def extended(base):
        more = {"trajectory_latents": 7, "prompt_embeddings": {}, "metadata": {"b": 8}, "to_cpu": False}
        return output_fields(with_rollout_data(base, **more))

    yield "rollout_output", partial(output_fields, full)
    for name, base in bases.items():
        yield f"extend {name}", partial(extended, base)
        for result in (9, {"image": 9}, {"payload": {"image": 9}, "metadata": {"b": 0, "d": 1}}):
            wrapped = wrap_rollout_postprocessor(lambda media, result: result)
            yield f"post-process {name} to {result}", partial(wrapped, base.output, result=result)


@scenario
def request_batch(_):
    from verl_omni.pipelines import request_batch as batch
    from vllm_omni.diffusion.data import DiffusionOutput

    windows = partial(batch.sample_per_sample_sde_windows, sde_window_range=(1, 9), num_timesteps=10, device="cpu")
    for size, seeds in [(None, [0]), (2, [0]), (2, [1, 2, 3]), (2, [1, 2]), (9, [0])]:
        generator = [*map(seeded, seeds)] if len(seeds) > 1 else seeded(0)
        yield f"windows {size} {seeds}", partial(windows, sde_window_size=size, batch_size=3, generator=generator)

    prompt_sets = {
        "ragged": [{"a": [1, 0, 3]}, {"b": [9], "additional_information": {"a": [[4]]}}],
        "absent": ["text", {}],
        "mixed": [{"a": [1]}, {}],
        "two rows": [{"a": [[1], [2]]}],
    }
    where = {"device": "cpu", "field_name": "ids"}
    for (name, prompts), default in itertools.product(prompt_sets.items(), [None, [5, 6], [[5], [0]], [[[1]]]]):
        arguments = prompts, ("a", "b"), default
        yield f"rows {name} {default}", partial(batch.collate_prompt_rows, *arguments, pad_value=7, **where)
    for name, length in itertools.product(["ragged", "absent"], [None, 2, 4]):
        options = {"token_lengths": [3, 1], "target_seq_len": length, **where}
        yield f"mask {name} {length}", partial(batch.collate_prompt_mask, prompt_sets[name], ("a",), None, **options)

    output = {"rows": [1, 2, 3, 4], "pair": (np.arange(4), torch.tensor(1)), "shared": [1], "text": "abcd"}
    result = DiffusionOutput(output=output, trajectory_latents=numbers(4), trajectory_timesteps=numbers(3), to_cpu=True)
    split = partial(batch.split_diffusion_output_by_request, result, SimpleNamespace(num_reqs=2))
    yield "split", lambda: [*map(output_fields, split(num_outputs_per_prompt=2))]


def model_config(checkpoint, **fields):
    from verl_omni.workers.config import DiffusionModelConfig

    return DiffusionModelConfig(
        **{"path": str(checkpoint), "algorithm": "flow_grpo", "attn_backend": "native", **fields}
    )


def with_processor_config(checkpoint):
    copy = shutil.copytree(checkpoint, checkpoint.with_name("prepared"), dirs_exist_ok=True)
    (copy / "processor/config.json").write_text('{"model_type": "qwen2_vl"}')
    return copy


@scenario
def configs(checkpoint):
    from verl.base_config import BaseConfig
    from verl_omni.pipelines.model_base import DiffusionModelBase
    from verl_omni.workers.config import DiffusionPipelineConfig, DiffusionRolloutAlgoConfig

    bare = partial(model_config, checkpoint, load_tokenizer=False)

    def shown(config):
        fields = {**config, "transformer_config": config.transformer_config["_class_name"], "mtp": None}
        return {
            key: value.replace(str(checkpoint), "") if isinstance(value, str) else value
            for key, value in fields.items()
        }

    def frozen(config):
        def refuses(key):
            try:
                setattr(config, key, config[key])
            except dataclasses.FrozenInstanceError:
                return True

        return " ".join(filter(refuses, config))

    def loaded(folder):
        config = model_config(folder, extra_tokenizers={"a": {"path": "tokenizer", "max_length": "7"}})
        return config.tokenizer, config.processor, config.get_processor(), config.extra_tokenizer_map

    yield "defaults", lambda: shown(bare())
    yield "frozen", lambda: [frozen(config) for config in (bare(), DiffusionPipelineConfig())]
    yield "mapping", lambda: (len(BaseConfig()), BaseConfig().get("x", 1), DiffusionPipelineConfig()["height"])
    yield "absent key", lambda: BaseConfig()["x"]
    yield "no processor/config.json", partial(loaded, checkpoint)
    yield "processor/config.json", partial(loaded, with_processor_config(checkpoint))
    yield "extra tokenizer with no path", partial(model_config, checkpoint, extra_tokenizers={"a": {}})
    for fields in [
        {"attn_backend": "x"},
        {"target_modules": ("a",)},
        {"target_modules": [1]},
        {"external_lib": "no_such"},
    ]:
        yield str(fields), partial(bare, **fields)
    for fields in [{"sample_strategy": "x"}, {"sample_strategy": "progressive", "iters_per_group": 0}]:
        yield str(fields), partial(DiffusionRolloutAlgoConfig, **fields)

    @DiffusionModelBase.register("Strict", "flow_grpo")
    class Strict(DiffusionModelBase):
        validate_lora_config = classmethod(lambda cls, config: config.lora_rank / 0)

    for rank in (0, 4):
        yield f"LoRA rank {rank}", lambda rank=rank: bare(architecture="Strict", lora_rank=rank).architecture


@scenario
def helpers(checkpoint):
    from verl.utils.chat_template import apply_chat_template
    from verl.utils.profiler import simple_timer
    from verl.utils.ray_utils import get_event_loop
    from verl.utils.tokenizer import normalize_token_ids

    wrapped = SimpleNamespace(input_ids=np.array([[1, 2]]))
    for ids in [(1, 2), [[1, 2]], [[1], [2]], {"input_ids": [1]}, {"a": 1}, wrapped, [torch.tensor(1)], ["x"], 3, []]:
        yield f"ids {ids}", partial(normalize_token_ids, ids)

    def timed():
        timings = {"a": 10.0}
        with simple_timer("a", timings), simple_timer("b", timings):
            numbers(1)
        return timings["a"] > 10, timings["b"] > 0

    yield "timer", timed
    with ThreadPoolExecutor(1) as thread:
        yield "event loop", thread.submit(lambda: get_event_loop() is get_event_loop()).result

    tokenizer = model_config(checkpoint).tokenizer
    tokenizer.chat_template = (
        "{% if messages[0].role != 'user' %}{{ raise_exception('no user') }}{% endif %}"
        "{% for message in messages %}{{ message.role }}<|im_end|>{% endfor %}"
    )
    render = partial(apply_chat_template, tokenizer, [{"role": "system", "content": "a"}])
    yield "no user turn, as text", partial(render, tokenize=False)
    yield "no user turn, as ids", lambda: tokenizer.decode(render())
    yield (
        "no user turn, as a dict",
        lambda: tokenizer.decode(render(return_dict=True, return_tensors="pt")["input_ids"][0]),
    )


@scenario
def agent_loop(checkpoint):
    from omegaconf import OmegaConf
    from verl.experimental.agent_loop import agent_loop as base
    from verl_omni.agent_loop.diffusion_agent_loop import DiffusionAgentLoopOutput
    from verl_omni.agent_loop.single_turn_agent_loop import DiffusionSingleTurnAgentLoop

    image = Image.new("RGB", (56, 56))

    def chat(text, with_image):
        content = [{"type": "image", "image": image}, {"type": "text", "text": text}] if with_image else text
        return [{"role": "system", "content": "Describe"}, {"role": "user", "content": content}]

    async def run(model, with_image=False, prompt_length=99, negative=True):
        sent = {}

        async def generate(request_id, **arguments):
            sent.update(arguments)
            return SimpleNamespace(diffusion_output=1, log_probs=2, num_preempted=None, extra_fields={"a": 3})

        async def process_vision_info(messages, image_patch_size, config):
            return [image] if with_image else None, None

        config = OmegaConf.create({"actor_rollout_ref": {"rollout": {"prompt_length": prompt_length}}, "data": {}})
        loop = DiffusionSingleTurnAgentLoop(
            trainer_config=base.DictConfigWrap(config),
            server_manager=SimpleNamespace(generate=generate),
            tokenizer=model.tokenizer,
            processor=model.processor,
            dataset_cls=SimpleNamespace(process_vision_info=process_vision_info),
            data_config=base.DictConfigWrap(config.data),
            extra_tokenizer_map=model.extra_tokenizer_map,
        )
        row = {"raw_negative_prompt": chat(" ", with_image)} if negative else {}
        output = await loop.run({"seed": 1}, raw_prompt=chat("make it red", with_image), **row)
        output.metrics.generate_sequences = 0.0
        assert output.prompt_ids == sent["prompt_ids"]
        output.prompt_ids = None
        sent["own"] = await loop.apply_chat_template(chat("a", False)[1:], remove_system_prompt=True)

        def text(ids):
            if isinstance(ids, dict):
                return {name: text(each) for name, each in ids.items()}
            return ids and model.tokenizer.decode(ids)

        return {key: text(value) if key.endswith(("ids", "own")) else value for key, value in sent.items()}, output

    def outcome(*args, **kwargs):
        return asyncio.run(run(*args, **kwargs))

    extra = {"short": {"path": "tokenizer", "max_length": 3}, "whole": {"path": "tokenizer"}}
    text_only, seeing = (
        model_config(checkpoint, extra_tokenizers=extra),
        model_config(with_processor_config(checkpoint)),
    )
    yield "extra tokenizers", partial(outcome, text_only)
    yield "too long, no negative", partial(outcome, text_only, prompt_length=5, negative=False)
    yield "an image but no processor", partial(outcome, text_only, with_image=True)
    yield "an image", partial(outcome, seeing, with_image=True)
    yield "an image, too long", partial(outcome, seeing, with_image=True, prompt_length=5)
    text_only.tokenizer.chat_template = None
    yield "no chat template", partial(outcome, text_only)

    base.register("mine")(type("Loop", (base.AgentLoopBase,), {"__module__": "package"}))
    yield (
        "registry",
        lambda: (base._agent_loop_registry["mine"], "diffusion_single_turn_agent" in base._agent_loop_registry),
    )
    yield "metrics", base.AgentLoopMetrics
    yield "output", partial(DiffusionAgentLoopOutput, prompt_ids=[1], response_diffusion_output=1, metrics={})
    yield "output without metrics", partial(DiffusionAgentLoopOutput, prompt_ids=[1], response_diffusion_output=1)


if __name__ == "__main__":
    lines = (f"{json.dumps(label)}: {json.dumps(value)}" for label, value in answers().items())
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
