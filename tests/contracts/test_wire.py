"""What VeRL-Omni's agent loop, server and engine do to the data decides these verdicts."""

import json

import pytest

from tests.corpus.edits import Edit, rollout, training, write_package
from tests.corpus.faults import FIELDS
from tests.forking import run_cli

KONTEXT, LOOP_CALL = "FluxKontextPipeline", "return await super().run("
UNLIMITED_T5 = Edit(
    "../pyproject.toml",
    None,
    "[tool.adapterkit.packages.my_flow_grpo.recipe.extra_tokenizers]\n"
    'clip = { path = "tokenizer", max_length = 77 }\nt5 = { path = "tokenizer_3" }',
)
CUT_WITH_END = rollout("return ids[: limit - len(end)] + end", "return ids[:limit]")


def returns(field):
    return rollout(FIELDS, f"{FIELDS[:-1]}, {field}}}")


def in_loop(line):
    return Edit("agent_loop.py", LOOP_CALL, f"{line}\n        {LOOP_CALL}")


def in_prepare_condition(line):
    head = "def prepare_condition(cls, micro_batch, latents, step):"
    return training(head, f"{head}\n        {line}")


MASK = returns('"attention_mask": run.text[0][1]')
# The contract, words of its failure or None if it holds, the family to generate, and the edits.
PACKAGES = {
    "a mask that training reads": (
        "reserved-keys",
        "attention_mask",
        None,
        [MASK, in_prepare_condition('micro_batch["attention_mask"]')],
    ),
    "a mask that nobody reads": ("reserved-keys", None, None, [MASK]),
    "the server's own field": ("rollout-output", "global_steps", None, [returns('"global_steps": 1')]),
    "a lost end token": ("token-ids", "end token", "StableDiffusion3Pipeline", [UNLIMITED_T5, CUT_WITH_END]),
    "a kept end token": ("token-ids", None, "StableDiffusion3Pipeline", [UNLIMITED_T5]),
    "a loop that reads the config": (
        "condition-delivery",
        None,
        KONTEXT,
        [in_loop('assert self.rollout_config.pipeline.height == sampling_params["height"]')],
    ),
    "an argument that the server lacks": (
        "rollout-output",
        "passes mask",
        KONTEXT,
        [
            in_loop("from functools import partial; server = self.server_manager"),
            in_loop("server.generate = partial(server.generate, mask=1)"),
        ],
    ),
    "a step number in training without scores": (
        "outside-window",
        None,
        None,
        [rollout("if inside:\n", 'if inside and (not settings["noise_level"] or settings["global_steps"]):\n')],
    ),
}


@pytest.mark.parametrize("name", PACKAGES)
def test_the_verdict_follows_the_real_host(engine, tmp_path, name):
    contract, says, like, edits = PACKAGES[name]
    finished = run_cli("verify", write_package(tmp_path, edits, like), "--select", contract, "--format", "json")
    [result] = [each for each in json.loads(finished.stdout)["results"] if each["id"] == contract]
    assert result["status"] == ("failed" if says else "passed"), finished
    assert not says or says in result["message"]
