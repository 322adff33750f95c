import shutil

import pytest

from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.checkpoint import check_weights, open_checkpoint
from adapterkit.reference_models.twins.stock import load_stock
from tests.reference_models.twins.editing import edit

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
CONFIG = "transformer/config.json"
INDEX = "model_index.json"
PROCESSOR = "processor/preprocessor_config.json"


def write(name, text):
    return lambda path: (path / name).write_text(text)


def change(name, **changes):
    return lambda path: edit(path / name, **changes)


def truncate(name):
    return lambda path: (path / name).write_bytes((path / name).read_bytes()[:-100])


def rename_all(ending):
    return lambda path: [file.rename(file.parent / (file.stem + ending)) for file in list(path.rglob("*.safetensors"))]


def link_to_nothing(path):
    for file in list(path.rglob("*.safetensors")):
        file.unlink()
        file.symlink_to("gone")


def add_remote_code(path):
    edit(path / INDEX, transformer=["remote", "Model"])
    (path / "transformer/remote.py").write_text("raise SystemExit")


FAULTS = {
    "no index": (lambda path: (path / INDEX).unlink(), "has no model_index.json"),
    "no class name": (change(INDEX, _class_name=None), "has no _class_name"),
    "no component": (lambda path: shutil.rmtree(path / "vae"), "lists the component vae"),
    "no config": (lambda path: (path / CONFIG).unlink(), "transformer is missing or has no config"),
    "no weights for one model": (lambda path: (path / WEIGHTS).unlink(), "transformer has no weights"),
    "truncated weights": (truncate(WEIGHTS), "safetensors is missing, truncated"),
    "truncated tokenizer": (truncate("tokenizer/tokenizer.json"), "tokenizer.json is not valid JSON"),
    "missing shard": (write(WEIGHTS + ".index.json", '{"weight_map": {"a": "two.safetensors"}}'), "two.safetensors"),
    "pickles": (rename_all(".bin"), "only pickled weights"),
    "a variant alone": (rename_all(".fp16.safetensors"), "only a variant, model.fp16.safetensors"),
    "shards with no index": (rename_all("-00001-of-00002.safetensors"), "no .safetensors.index.json"),
    "links to nothing": (link_to_nothing, "safetensors is missing"),
    "a list": (write(CONFIG, "[]"), "must hold a JSON object"),
    "deep JSON": (write(CONFIG, '{"a":' * 100 + "1" + "}" * 100), "nested more than 32"),
    "bottomless JSON": (write(INDEX, "[" * 1_000_000), "nested more than 32"),
    "absurd depth": (change(CONFIG, num_layers=10**6), "absurd size: 'num_layers'"),
    "absurd channels": (change(CONFIG, in_channels=10**12), "absurd size: 'in_channels'"),
    "absurd schedule": (change("scheduler/scheduler_config.json", num_train_timesteps=10**12), "absurd size"),
    "absurd float": (change("scheduler/scheduler_config.json", num_train_timesteps=1e6), "absurd size"),
    "absurd rotary table": (change(CONFIG, axes_lens=[512, 2**20]), "absurd size: 'axes_lens'"),
    "absurd stages": (change("vae/config.json", dim_mult=[1] * 100), "absurd size: 'dim_mult'"),
    "absurd picture": (change(PROCESSOR, size={"height": 10**5, "width": 10**5}), "absurd size: 'height'"),
    "absurd area": (change(PROCESSOR, size={"shortest_edge": 10**10}), "absurd size: 'shortest_edge'"),
    "remote pipeline": (change(INDEX, _class_name=["pipeline", "Mine"]), "remote code"),
    "remote model": (add_remote_code, "remote.py is remote code"),
    "a path for a component": (change(INDEX, **{"../vae": ["diffusers", "AutoencoderKL"]}), "does not name a folder"),
}


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_checkpoint_is_refused_with_its_cause(checkpoint, fault, weights):
    spoil, cause = FAULTS[fault]
    spoil(checkpoint)
    with pytest.raises(CannotRun, match=cause):
        open_checkpoint(str(checkpoint), weights=weights)


def test_configs_alone_open_only_where_no_weights_are_asked_for(checkpoint):
    for file in list(checkpoint.rglob("*.safetensors")):
        file.unlink()
    opened = open_checkpoint(str(checkpoint), weights=False)
    assert not opened.has_weights and not opened.is_tiny
    with pytest.raises(CannotRun, match="has no weights"):
        open_checkpoint(str(checkpoint), weights=True)


def test_options_and_absent_components_in_the_index_are_not_components(checkpoint):
    edit(checkpoint / INDEX, image_encoder=[None, None], is_distilled=True, sizes=[512, 512])
    assert set(open_checkpoint(str(checkpoint), weights=True).models) == {"text_encoder", "transformer", "vae"}


def test_an_upper_bound_is_not_a_size(checkpoint):
    edit(checkpoint / PROCESSOR, size={"shortest_edge": 4096, "longest_edge": 2**25}, max_pixels=2**25)
    assert open_checkpoint(str(checkpoint), weights=True).is_tiny


def test_shards_load_and_a_variant_beside_them_is_not_read(checkpoint):
    transformer = load_stock(checkpoint, "diffusers:QwenImageEditPlusPipeline").transformer
    (checkpoint / WEIGHTS).unlink()
    transformer.save_pretrained(checkpoint / "transformer", max_shard_size="200KB")
    (checkpoint / "transformer/diffusion_pytorch_model.fp16.safetensors").write_bytes(b"cut short")
    opened = open_checkpoint(str(checkpoint), weights=True)
    assert len(opened.models["transformer"].files(".safetensors")) > 2
    assert sum(check_weights(opened.models["transformer"]).values()) == transformer.num_parameters()


def test_a_read_only_folder_of_links_loads(twin, tmp_path):
    def link(source, target):
        (tmp_path / target).symlink_to(source)

    shutil.copytree(twin("QwenImagePipeline"), tmp_path / "snapshot", copy_function=link)
    for folder in (tmp_path / "snapshot").glob("**/"):
        folder.chmod(0o555)
    assert open_checkpoint(str(tmp_path / "snapshot"), weights=True).is_tiny
    assert load_stock(tmp_path / "snapshot", "diffusers:QwenImagePipeline").transformer.config.num_layers == 2


@pytest.mark.parametrize("changes", [dict(num_layers=3), dict(joint_attention_dim=40)])
def test_weights_that_do_not_fit_their_config_are_refused(checkpoint, changes):
    edit(checkpoint / CONFIG, **changes)
    with pytest.raises(CannotRun, match="cannot load"):
        load_stock(checkpoint, "diffusers:QwenImageEditPlusPipeline")
