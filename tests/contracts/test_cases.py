import json
import shlex

import pytest

from adapterkit.contracts.cases import COVERING, Case, drawn
from adapterkit.errors import CannotRun
from tests.corpus.edits import training, write_package
from tests.forking import run_cli


def test_a_seed_always_means_the_same_cases():
    assert drawn(3, 5) == drawn(3, 5) != drawn(4, 5)
    assert len(set(drawn(3, 5))) == 5


def test_drawn_windows_fit_their_schedule_and_cases_survive_the_command_line():
    for case in (*COVERING, *drawn(0, 200)):
        size, first, end = case.window or (1, 0, 1)
        assert 0 <= first <= end - size and end < case.steps
        assert Case.parse(case.argument) == case


@pytest.mark.parametrize(
    "argument",
    [
        *("", "[1]", '{"sise": [1, 2]}', '{"steps": "two"}', '{"size": [8]}'),
        *(json.dumps({field: 10**12}) for field in ("steps", "images", "negative_words", "shorter_text")),
        '{"window": [1, 0, 1000000000000]}',
        '{"negative_words": -1}',
    ],
)
def test_a_mistyped_or_absurd_case_is_refused(argument):
    with pytest.raises(CannotRun, match="--case"):
        Case.parse(argument)


def test_a_failure_is_shrunk_and_its_command_replays_it(engine, tmp_path):
    write_package(tmp_path, [training('mask": negative_mask', 'mask": torch.ones_like(negative_mask)')])

    def failure(*arguments):
        finished = run_cli(*arguments, "--format", "json", cwd=tmp_path)
        [result] = json.loads(finished.stdout)["results"]
        return result

    first = failure("verify", "--select", "replay-parity")
    command = shlex.split(first["reproduce"])
    # Padded negative prompts need two samples and CFG, and nothing else.
    needed = json.loads(command[command.index("--case") + 1])
    assert needed.keys() == {"prompt_words", "negative_words", "true_cfg_scale"}
    again = failure(*command[1:])
    assert (again["status"], again["evidence"]) == ("failed", first["evidence"])
