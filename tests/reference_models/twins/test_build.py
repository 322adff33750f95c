import json
import shutil
import sys

import pytest
import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config

from adapterkit.errors import CannotRun
from adapterkit.records import Row, Sampling
from adapterkit.reference_models.twins import models
from adapterkit.reference_models.twins.build import write_twin
from adapterkit.reference_models.twins.checkpoint import open_checkpoint, weightless_files
from adapterkit.reference_models.twins.stock import load_stock, stock_arguments
from adapterkit.reference_models.twins.stored import write_family
from tests.forking import run_cli
from tests.reference_models.twins.editing import config, contents, edit

OWN_MODULE = """
import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config


class Denoiser(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self, channels=64, width=3072, depth=40, heads=24, words=3584, mlp_dim=12288):
        super().__init__()
        self.text = torch.nn.Linear(words, width)
        self.blocks = torch.nn.ModuleList(torch.nn.TransformerEncoderLayer(width, heads, mlp_dim) for _ in range(depth))
"""


class Unshrinkable(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self, girth=50_000):
        super().__init__()
        self.layer = torch.nn.Linear(girth, girth)


def use_transformer(checkpoint, module, name):
    edit(checkpoint / "model_index.json", transformer=[module, name])
    (checkpoint / "transformer/config.json").write_text("{}")


def image_of(path):
    stock = load_stock(path, "diffusers:QwenImagePipeline")
    return stock(**stock_arguments(stock, Row("a cat"), Sampling(num_inference_steps=2)))[0]


@pytest.fixture
def full_size(tmp_path):
    write_family("QwenImagePipeline", tmp_path / "full")
    return tmp_path / "full"


@pytest.mark.parametrize("family", ["QwenImageEditPlusPipeline", "StableDiffusion3Pipeline", "Flux2KleinPipeline"])
def test_the_twin_of_a_twin_is_the_same(twin, tmp_path, family):
    write_twin(str(twin(family)), tmp_path / "again")
    assert contents(tmp_path / "again") == contents(twin(family))


def test_a_twin_neither_reads_nor_moves_the_global_seed(twin, tmp_path):
    expected = contents(twin("FluxPipeline"))
    state = torch.manual_seed(1).get_state()
    write_twin("FluxPipeline", tmp_path / "out")
    assert contents(tmp_path / "out") == expected
    assert torch.equal(torch.get_rng_state(), state)


def test_the_weightless_files_are_enough_and_the_class_can_be_renamed(twin, tmp_path):
    for relative, file in weightless_files(open_checkpoint(str(twin("QwenImagePipeline")), weights=False)).items():
        assert file.suffix != ".safetensors"
        (tmp_path / "kept" / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / "kept" / relative)
    write_twin(str(tmp_path / "kept"), tmp_path / "out", class_name="MyPipeline")
    assert open_checkpoint(str(tmp_path / "out"), weights=True).class_name == "MyPipeline"
    assert image_of(tmp_path / "out").isfinite().all()


def test_configs_edited_to_full_size_shrink_again_and_no_weights_are_read(checkpoint, tmp_path):
    before = config(checkpoint / "transformer")
    sizes = dict(num_layers=60, num_attention_heads=24, attention_head_dim=128, axes_dims_rope=[16, 56, 56])
    edit(checkpoint / "transformer/config.json", **sizes, joint_attention_dim=3584)
    text = config(checkpoint / "text_encoder")["text_config"] | dict(hidden_size=3584, num_hidden_layers=28)
    edit(checkpoint / "text_encoder/config.json", text_config=text)
    for file in checkpoint.rglob("*.safetensors"):
        file.write_bytes(b"not weights")
    assert not open_checkpoint(str(checkpoint), weights=False).is_tiny
    write_twin(str(checkpoint), tmp_path / "out")
    assert config(tmp_path / "out/transformer") == before
    assert open_checkpoint(str(tmp_path / "out"), weights=True).is_tiny


def test_a_config_in_the_layout_of_transformers_4_shrinks_and_keeps_its_vocabulary(full_size, tmp_path):
    flat = dict(
        architectures=["Qwen2_5_VLForConditionalGeneration"],
        model_type="qwen2_5_vl",
        torch_dtype="bfloat16",
        vocab_size=152064,
        hidden_size=3584,
        intermediate_size=18944,
        num_hidden_layers=28,
        max_window_layers=28,
        num_attention_heads=28,
        num_key_value_heads=4,
        rope_theta=1e6,
        rope_scaling={"type": "mrope", "mrope_section": [16, 24, 24]},
        vision_config=dict(hidden_size=1280, out_hidden_size=3584, fullatt_block_indexes=[7, 15, 23, 31]),
        quantization_config={"quant_method": "bitsandbytes"},
    )
    for layout, content in {"flat": flat, "both": flat | {"text_config": dict(flat, vision_config=None)}}.items():
        (full_size / "text_encoder/config.json").write_text(json.dumps(content))
        write_twin(str(full_size), tmp_path / layout)
        assert config(tmp_path / layout / "text_encoder")["text_config"]["vocab_size"] == 152064
        assert contents(tmp_path / layout / "tokenizer") == contents(full_size / "tokenizer")
        assert image_of(tmp_path / layout).isfinite().all()


def test_small_configs_keep_their_sizes(checkpoint, tmp_path):
    edit(checkpoint / "transformer/config.json", num_layers=3, num_attention_heads=4)
    write_twin(str(checkpoint), tmp_path / "out")
    assert config(tmp_path / "out/transformer") == config(checkpoint / "transformer")


def test_a_class_in_the_current_folder_shrinks_by_the_general_rules(full_size, tmp_path):
    (tmp_path / "own_model.py").write_text(OWN_MODULE)
    use_transformer(full_size, "own_model", "Denoiser")
    finished = run_cli("tiny", "full", "--out", "out", cwd=tmp_path)
    assert finished.code == 0, finished
    sizes = {key: value for key, value in config(tmp_path / "out/transformer").items() if key[0] != "_"}
    assert sizes == dict(channels=64, width=48, depth=2, heads=2, words=48, mlp_dim=96)


@pytest.mark.parametrize(
    ("module", "name", "cause"),
    [
        (__name__, "Unshrinkable", "would still take .* already tiny"),
        ("pathlib", "Path", "neither a diffusers nor a transformers model"),
        ("not_installed", "Denoiser", "cannot import Denoiser from not_installed"),
    ],
)
def test_what_cannot_be_shrunk_is_refused_and_nothing_is_left(full_size, tmp_path, monkeypatch, module, name, cause):
    monkeypatch.setattr(sys, "path", sys.path[:])
    use_transformer(full_size, module, name)
    with pytest.raises(CannotRun, match=cause):
        write_twin(str(full_size), tmp_path / "new/out")
    assert list(tmp_path.iterdir()) == [full_size]


def test_a_tokenizer_without_a_vocabulary_is_refused(full_size, tmp_path):
    (full_size / "tokenizer/tokenizer.json").unlink()
    with pytest.raises(CannotRun, match="tokenizer has no vocabulary"):
        write_twin(str(full_size), tmp_path / "out")


def test_an_interrupted_build_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(model, generator):
        if isinstance(model, models.transformers.PreTrainedModel):
            raise KeyboardInterrupt

    monkeypatch.setattr(models, "enliven", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_twin("QwenImagePipeline", tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_the_command_fills_an_empty_folder_and_never_a_used_one(twin, tmp_path):
    assert run_cli("tiny", "FluxPipeline", "--out", ".", cwd=tmp_path).code == 0
    finished = run_cli("tiny", "WanPipeline", "--out", tmp_path)
    assert finished.code == 2 and "not an empty folder" in finished.stderr, finished
    assert contents(tmp_path) == contents(twin("FluxPipeline"))


def test_the_folder_may_lie_behind_a_link_to_another_file_system(twin, tmp_path, other_file_system):
    (tmp_path / "link").symlink_to(other_file_system)
    write_twin("QwenImagePipeline", tmp_path / "link/new/out")
    assert contents(other_file_system / "new/out") == contents(twin("QwenImagePipeline"))


def test_an_unknown_name_lists_the_families(tmp_path):
    finished = run_cli("tiny", "FluxPipelin", "--out", "out", cwd=tmp_path)
    assert finished.code == 2 and "FluxKontextPipeline" in finished.stderr, finished
    assert not any(tmp_path.iterdir())
