import json

import pytest

from adapterkit.contracts import CONTRACTS
from tests.corpus.edits import Edit, apply_edits
from tests.corpus.unirl_faults import FAULTS, SOUND_DEFERRED_WRITE, VIDEO, ar, bundle, pipeline, recipe, stage
from tests.corpus.unirl_packages import IMAGE, LANGUAGE, failures, import_unirl, write_package


@pytest.fixture
def edited(tmp_path):
    import_unirl()
    return lambda base, *edits: apply_edits(write_package(tmp_path, base), edits)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_the_contract_that_names_the_cause_rejects_the_fault(fault, edited):
    found = failures(edited(fault.base, *fault.edits), "--select", fault.contract)
    assert list(found) == [fault.contract]
    assert fault.says in f"{found[fault.contract]['message']} {found[fault.contract].get('evidence')}"


@pytest.mark.full
@pytest.mark.parametrize("fault", [each for each in FAULTS if each.base != VIDEO], ids=lambda fault: fault.name)
def test_the_whole_suite_gives_the_fault_one_headline(fault, edited):
    # UniRL's own sd3, on which some faults are built, already fails `sizes`.
    assert list(failures(edited(fault.base, *fault.edits), "--examples", 1, "--ignore", "sizes")) == [fault.headline]


def test_every_contract_has_a_package_that_trips_it():
    own = {id for id, each in CONTRACTS.items() if each.hosts == ("unirl",)}
    shared = {"recipe-settings", "pixel-areas", "bf16-buffers"}
    assert own | shared == {fault.contract for fault in FAULTS}


def test_a_deferred_write_under_its_canonical_name_is_sound(edited):
    assert failures(edited(IMAGE, SOUND_DEFERRED_WRITE), "--select", "meta-init,canonical-names") == {}


def test_without_a_stock_negative_any_string_of_equal_embedding_is_sound(edited):
    package = edited("FluxPipeline", pipeline('PROMPT = " "', 'PROMPT = ""'))
    assert failures(package, "--select", "empty-negative") == {}


def test_a_subclass_that_hands_its_settings_on_is_sound(edited):
    subclass = "class Mine(SD3Pipeline):\n    def __init__(self, **settings):\n        super().__init__(**settings)"
    assert failures(edited("sd3", pipeline(None, subclass)), "--select", "trajectory-shape", "--examples", 1) == {}


def test_a_bundle_may_offer_the_trainable_module_too(edited):
    method = "    def trainable_module(self):\n        return self.transformer\n\n    @classmethod"
    package = edited(IMAGE, Edit("bundle.py", "    @classmethod", method))
    assert failures(package, "--select", "pure-bundle,shared-module") == {}


def test_what_unirls_trainer_allows_is_sound(edited):
    package = edited(
        IMAGE,
        # The trainable module under another name.
        bundle("self.transformer =", "self.dit ="),
        stage("self.model.transformer", "self.model.dit"),
        recipe("attr: transformer", "attr: dit"),
        # A pipeline that takes the config, as some of UniRL's do, and reads the rank that the worker gave the bundle.
        pipeline("        bundle: MyBundle,", "        bundle: MyBundle,\n        config,"),
        pipeline("self.bundle = bundle", "self.bundle, self.rank = bundle, bundle.rank_info.rank"),
        recipe("  trajectory_precision: fp32", "  config: ${bundle.config}\n  _convert_: all"),
        # Latents in fp32, which FSDP casts.
        stage("sample.to(self.model.device, self.model.dtype)", "sample.to(self.model.device)"),
    )
    assert failures(package, "--select", "shared-module,recipe,bf16") == {}


def test_a_device_that_only_the_bundle_made_is_gone_on_a_worker(edited):
    package = edited(
        IMAGE,
        bundle("self.device = device", "self.device = torch.device(device)"),
        stage("schedule.to(device)", "schedule.to(device.type)"),
    )
    assert "'str' object" in failures(package, "--select", "rollout-output")["rollout-output"]["evidence"]


def test_replay_runs_in_training_mode(edited):
    dropout = "transformer.proj_out = torch.nn.Sequential(transformer.proj_out, torch.nn.Dropout().eval())"
    package = edited(IMAGE, bundle("bundle = cls(", f"{dropout}\n        bundle = cls("))
    assert list(failures(package, "--select", "replay-transition", "--examples", 1)) == ["replay-transition"]


def test_a_language_stage_must_turn_its_checkpoints_dropout_off(edited, tmp_path):
    package = edited(LANGUAGE, ar("self.model.transformer.eval()", ""))
    config = tmp_path / "checkpoint/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attention_dropout": 0.5}))
    assert list(failures(package, "--model", config.parent, "--select", "ar-replay-parity")) == ["ar-replay-parity"]


def test_a_chat_stage_may_join_the_turns_of_one_role(edited):
    joined = (
        "            from itertools import groupby\n"
        '            groups = groupby(messages, key=lambda message: message["role"])\n'
        '            messages = [{"role": r, "content": "\\n".join(m["content"] for m in g)} for r, g in groups]\n'
        "            ids = self.bundle"
    )
    package = edited(LANGUAGE, pipeline("            ids = self.bundle", joined))
    assert failures(package, "--select", "system-rule,conversation-order") == {}


@pytest.mark.full
def test_a_package_that_asks_for_a_coarser_grid_is_sound(edited):
    coarser = pipeline("if height % TOKEN_PIXELS or width % TOKEN_PIXELS:", "if height % 64 or width % 64:")
    assert failures(edited(IMAGE, coarser), "--examples", 1) == {}
