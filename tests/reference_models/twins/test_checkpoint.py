import shutil

import pytest

from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.checkpoint import open_checkpoint
from adapterkit.reference_models.twins.stock import load_stock
from tests.reference_models.twins.editing import edit

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
CONFIG = "transformer/config.json"
INDEX = "model_index.json"


def write(name, text):
    return lambda path: (path / name).write_text(text)


def change(name, **changes):
    return lambda path: edit(path / name, **changes)


def truncate(name):
    return lambda path: (path / name).write_bytes((path / name).read_bytes()[:-100])


def pickle_all(path):
    for file in list(path.rglob("*.safetensors")):
        file.rename(file.with_suffix(".bin"))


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
    "pickles": (pickle_all, "only pickled weights"),
    "a list": (write(CONFIG, "[]"), "must hold a JSON object"),
    "deep JSON": (write(CONFIG, '{"a":' * 100 + "1" + "}" * 100), "nested more than 32"),
    "bottomless JSON": (write(INDEX, "[" * 1_000_000), "nested more than 32"),
    "absurd depth": (change(CONFIG, num_layers=10**6), "absurd size: 'num_layers'"),
    "absurd channels": (change(CONFIG, in_channels=10**12), "absurd size: 'in_channels'"),
    "absurd schedule": (change("scheduler/scheduler_config.json", num_train_timesteps=10**12), "absurd size"),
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
