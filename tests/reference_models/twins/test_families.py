"""Every family's twin runs in both stock libraries, and each of its inputs matters."""

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer

from adapterkit.calls import compare, record_calls
from adapterkit.records import Row, Sampling
from adapterkit.reference_models.twins.areas import shrink_pixel_areas
from adapterkit.reference_models.twins.families import FAMILIES
from adapterkit.reference_models.twins.stock import load_stock, stock_arguments
from tests.forking import in_fork

NEEDS_IMAGE = [family for family in FAMILIES if any(word in family for word in ("Edit", "Kontext", "ImageTo"))]
TAKES_IMAGE = [*NEEDS_IMAGE, "Flux2Pipeline", "Flux2KleinPipeline"]
# Thirty times the tolerance within which two outputs count as equal.
MOVES = 3e-3


def picture(seed, size=(96, 96)):
    colours = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size)


def sampling(family, **changes):
    length = 256 if family == "OvisImagePipeline" else 512
    return Sampling(num_inference_steps=2, max_sequence_length=length, **changes)


def run(stock, row, settings):
    shrink_pixel_areas()
    with record_calls(stock.transformer) as calls:
        image = stock(**stock_arguments(stock, row, settings), generator=torch.Generator().manual_seed(0))[0]
    return calls, image


def change(before, after):
    return ((after - before).norm() / before.norm()).item()


@torch.no_grad()
def predict(transformer, call, **changes):
    return transformer(**call.arguments | changes)[0][0]


def effects(path, family):
    stock = load_stock(path, f"diffusers:{family}")
    images = (picture(0),) if family in TAKES_IMAGE else ()
    (first, *_, last), image = run(stock, Row("a red cat", images=images), sampling(family))
    output = first.output[0]
    others = {"prompt": Row("a blue cat", images=images)}
    if images:
        others["image"] = Row("a red cat", images=(picture(1),))
    target = slice(36) if output.ndim == 2 else slice(None)
    moved = {
        name: change(output[target], run(stock, row, sampling(family))[0][0].output[0][target])
        for name, row in others.items()
    }
    time = "t" if "t" in first.arguments else "timestep"
    moved["timestep"] = change(output, predict(stock.transformer, first, **{time: last.arguments[time]}))

    # A model that is blind to positions would shift its output along with its input.
    name, latents = next(iter(first.arguments.items()))
    axis = -2 if output.ndim == 2 else -1
    shifted = [each.roll(2, axis) for each in latents] if isinstance(latents, list) else latents.roll(2, axis)
    moved["positions"] = change(output, predict(stock.transformer, first, **{name: shifted}).roll(-2, axis))
    return moved, image.std().item(), ((image == 0) | (image == 1)).float().mean().item()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_input_moves_the_output(twin, family):
    moved, contrast, saturated = in_fork(effects, twin(family), family)
    assert min(moved.values()) > MOVES, moved
    assert contrast > 0.05
    assert saturated < 0.25


def engine_difference(path, family):
    from vllm_omni.diffusion.registry import DiffusionModelRegistry
    from vllm_omni.diffusion.request import OmniDiffusionRequest
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    from adapterkit.hosts.vllm.engine import Engine

    stock = load_stock(path, f"diffusers:{family}")
    engine = Engine(path, DiffusionModelRegistry._try_load_model_cls(family), "cpu", torch.float32)
    shrink_pixel_areas()
    prompt = {"prompt": "a red cat"} | ({"multi_modal_data": {"image": picture(0)}} if family in NEEDS_IMAGE else {})
    params = OmniDiffusionSamplingParams(
        height=96, width=96, num_inference_steps=2, seed=0, extra_args={"enable_prompt_rewrite": False}
    )
    with record_calls(engine.pipeline.transformer) as calls:
        engine.generate([OmniDiffusionRequest(prompt, params, "request")])
    call = calls[0]
    for engine_only in ("txt_seq_lens", "current_model"):
        call.arguments.pop(engine_only, None)
    # The layer norms of Wan's image embedder have an epsilon of 1e-6 in vLLM-Omni and 1e-5 in diffusers.
    tolerance = 1e-4 if family == "WanImageToVideoPipeline" else 1e-5
    return str(compare("output", predict(stock.transformer, call), call.output[0], tolerance) or "")


@pytest.mark.parametrize("family", FAMILIES)
def test_vllm_omni_runs_the_same_transformer(engine, twin, family):
    assert in_fork(engine_difference, twin(family), family) == ""


def token_counts(path, family):
    stock = load_stock(path, f"diffusers:{family}")
    counts = []
    for width, height in [(96, 96), (64, 128), (128, 64)]:
        row = Row("a cat", images=(picture(0, (width, height)),))
        calls, image = run(stock, row, sampling(family, width=width, height=height))
        assert image.shape[-2:] == (height, width)
        counts.append(calls[0].arguments["hidden_states"].shape[1])
    return counts


@pytest.mark.parametrize("family", [family for family in TAKES_IMAGE if "Wan" not in family])
def test_small_images_keep_their_size(twin, family):
    assert in_fork(token_counts, twin(family), family) == [2 * 36, 2 * 32, 2 * 32]


@pytest.mark.parametrize("family", ["QwenImagePipeline", "QwenImageEditPlusPipeline"])
def test_the_chat_template_is_the_pipelines_and_its_prefix_has_its_real_length(twin, family):
    stock = load_stock(twin(family), f"diffusers:{family}")
    prefix = stock.prompt_template_encode.partition("{}")[0]
    assert len(stock.tokenizer(prefix).input_ids) == stock.prompt_template_encode_start_idx
    system = prefix.removeprefix("<|im_start|>system\n").partition("<|im_end|>")[0]
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "a cat"}]
    text = stock.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert text == stock.prompt_template_encode.format("a cat")


def test_the_processor_renders_images_and_lacks_a_config_like_the_real_one(twin):
    folder = twin("QwenImageEditPlusPipeline") / "processor"
    content = [{"type": "text", "text": "Picture 1: "}, {"type": "image"}, {"type": "text", "text": "go"}]
    text = AutoProcessor.from_pretrained(folder).apply_chat_template([{"role": "user", "content": content}])
    assert "user\nPicture 1: <|vision_start|><|image_pad|><|vision_end|>go<|im_end|>" in text
    assert not (folder / "config.json").exists()


@pytest.mark.parametrize("family", ["QwenImagePipeline", "Flux2Pipeline", "ZImagePipeline"])
def test_byte_level_tokenizers_lose_nothing(twin, family):
    tokenizer = AutoTokenizer.from_pretrained(twin(family) / "tokenizer")
    text = " a  cat,\n\t猫 🐈 "
    assert tokenizer.decode(tokenizer(text).input_ids) == text


def test_a_multistep_scheduler_becomes_euler_with_the_same_shift(twin):
    scheduler = load_stock(twin("WanPipeline"), "diffusers:WanPipeline").scheduler
    assert (type(scheduler).__name__, scheduler.config.shift) == ("FlowMatchEulerDiscreteScheduler", 3.0)
