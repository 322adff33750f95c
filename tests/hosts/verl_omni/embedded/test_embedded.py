import ast
import inspect
import json
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from adapterkit.hosts.verl_omni import embedded
from adapterkit.hosts.verl_omni.embedded.offers import OFFERS
from tests.forking import in_fork
from tests.hosts.verl_omni.embedded import scenarios

needs_real_host = pytest.mark.skipif(not find_spec("verl_omni"), reason="real VeRL-Omni is not installed")
by_scenario = pytest.mark.parametrize("name", scenarios.SCENARIOS)


def on_embedded_host(function, *args):
    def run():
        for name in [name for name in sys.modules if name.split(".")[0] in ("verl", "verl_omni")]:
            del sys.modules[name]
        embedded.install()
        return function(*args)

    return in_fork(run)


@pytest.fixture(scope="module")
def ours(engine):
    return on_embedded_host(scenarios.answers)


@pytest.fixture(scope="module")
def theirs(engine):
    return in_fork(scenarios.answers)


def of(name, answers):
    return {label: value for label, value in answers.items() if label.startswith(f"{name}: ")}


def roughly(value):
    if isinstance(value, dict):
        return {key: roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return [roughly(item) for item in value]
    return pytest.approx(value, rel=1e-5, abs=1e-6, nan_ok=True) if isinstance(value, float) else value


@by_scenario
def test_answers_are_those_recorded_from_the_real_host(name, ours):
    assert of(name, ours) == roughly(of(name, json.loads(scenarios.RECORDED.read_text())))


@needs_real_host
@by_scenario
def test_answers_equal_the_real_hosts_to_the_last_bit(name, ours, theirs):
    for label, answer in of(name, theirs).items():
        assert json.dumps(ours[label], sort_keys=True) == json.dumps(answer, sort_keys=True), label


def test_every_offered_name_is_in_a_scenario():
    nodes = list(ast.walk(ast.parse(inspect.getsource(scenarios))))
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    offered = {name for offer in OFFERS.values() for name in offer.names}
    assert offered - used == {"get_device_id"}, "it needs a GPU, and has the next test"


def device():
    from verl.utils.device import get_device_id, get_device_name

    return get_device_name(), str(torch.zeros(1).to(get_device_id()).device)


def test_the_device_is_one_that_this_machine_has():
    name, holder = on_embedded_host(device)
    assert holder.partition(":")[0] == name
    # Real verl says "cuda" on any machine, and has no answer for the id without a GPU.
    if name == "cuda" and find_spec("verl_omni"):
        assert in_fork(device) == (name, holder)


@needs_real_host
def test_a_name_counted_as_a_typo_is_one_that_the_real_host_lacks_too(engine):
    def unlisted():
        return {
            f"{module}.{name}"
            for module, offer in OFFERS.items()
            if offer.lacking is not None
            for name, value in vars(import_module(module)).items()
            if str(getattr(value, "__module__", "")).startswith("verl") and not name.startswith("_")
            if name not in (*offer.names, *offer.lacking)
        }

    assert in_fork(unlisted) == set()


def test_a_name_that_only_the_real_host_has_is_told_from_a_mistake(engine):
    expected = {
        "import verl_omni.trainer.main_diffusion": "verl_omni.trainer",
        "from verl_omni.pipelines.sd3_flow_grpo import common": "verl_omni.pipelines.sd3_flow_grpo",
        "from verl.utils import fs": "verl.utils.fs",
        "from verl.utils import tensordict_utils as tu; tu.unpad": "verl.utils.tensordict_utils.unpad",
        "from verl_omni.pipelines.model_base import OmniModelBase": "verl_omni.pipelines.model_base.OmniModelBase",
        "try: from verl import DataProto\nexcept ImportError: raise RuntimeError": "verl.DataProto",
        "from verl_omni.pipelines.model_base import DiffusionModelBaze": None,
        "from verl_omni.pipelines.schedulers import FlowMatchSDEScheduler": None,
        "from verl_omni.pipelines.model_base import DiffusionModelBase; DiffusionModelBase.regster": None,
        "import verlish": None,
        "from torch import nothing": None,
        "raise AttributeError('verl')": None,
    }

    def missing(code):
        with pytest.raises((ImportError, AttributeError, RuntimeError)) as raised:
            exec(code)
        return embedded.missing_name(raised.value)

    assert on_embedded_host(lambda: {code: missing(code) for code in expected}) == expected


def test_installing_twice_keeps_the_registries():
    def register_and_reinstall():
        import_module("verl_omni.pipelines.model_base").VllmOmniPipelineBase.register("A", "b")(type("Kept", (), {}))
        finders = len(sys.meta_path)
        embedded.install()
        base = import_module("verl_omni.pipelines.model_base").VllmOmniPipelineBase
        return base.get_class("A", "b").__name__, len(sys.meta_path) - finders

    assert on_embedded_host(register_and_reinstall) == ("Kept", 0)
    assert not embedded.is_installed()
