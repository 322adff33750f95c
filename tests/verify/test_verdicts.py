"""Folding, known failures and the exit status, from given outcomes."""

from pathlib import Path

import pytest

from adapterkit.contracts import CONTRACTS, contract
from adapterkit.project.package import Package
from adapterkit.verify.options import Options
from adapterkit.verify.outcome import Outcome
from adapterkit.verify.plan import Job
from adapterkit.verify.progress import Progress, Task
from adapterkit.verify.runner import conclude

PASSED, FAILED = Outcome("passed"), Outcome("failed", "it differs")
FOREIGN, REFUSED = Outcome("not applicable", "no images"), Outcome("cannot run", "no twin")


@pytest.fixture(autouse=True)
def _contracts():
    after = {"root": (), "middle": ("root",), "leaf": ("middle",), "other": (), "hen": ("egg",), "egg": ("hen",)}
    for id, causes in after.items():
        contract(id, remedy="Mend it.", after=causes)(lambda subject: None)
    yield
    for id in after:
        del CONTRACTS[id]


def progress(outcomes, **settings):
    """An outcome of None stands for a contract that was selected, but never started."""
    each = Progress(Job("pkg", Package(Path("/pkg"), "pkg", Path("/"), **settings), tuple(outcomes)))
    for id, outcome in outcomes.items():
        if outcome:
            each.record(Task(id), outcome)
    return each


def report(*progresses):
    return conclude(progresses, Options(), 0.0)


def verdicts(outcomes, **settings):
    return {each.id: each.blocked_by or each.status for each in report(progress(outcomes, **settings)).results}


def test_a_failure_folds_under_its_earliest_cause_even_across_one_that_holds():
    assert verdicts(dict(root=FAILED, middle=FAILED, leaf=FAILED, other=FAILED)) == dict(
        root="failed", middle="root", leaf="root", other="failed"
    )
    assert verdicts(dict(root=FAILED, middle=PASSED, leaf=FAILED)) == dict(root="failed", middle="passed", leaf="root")
    assert verdicts(dict(root=FAILED, leaf=FAILED)) == dict(root="failed", leaf="root")


def test_one_exception_gives_one_headline():
    raised = Outcome("failed", "KeyError", signature="line 3")

    assert verdicts(dict(root=raised, other=raised)) == dict(root="failed", other="root")


def test_failures_that_explain_each_other_keep_a_headline():
    assert verdicts(dict(hen=FAILED, egg=FAILED)) == dict(hen="failed", egg="hen")


def test_known_failures_are_strict():
    known = dict(root="upstream's", other="mended since")

    assert verdicts(dict(root=FAILED, leaf=FAILED, other=PASSED), known_failures=known) == dict(
        root="known", leaf="root", other="failed"
    )


@pytest.mark.parametrize(
    ("outcomes", "settings", "code"),
    [
        ({"root": PASSED, "replay-parity": PASSED}, {}, 0),
        ({"root": PASSED}, {}, 0),
        ({"root": FOREIGN}, {}, 2),
        ({"root": PASSED, "replay-parity": FOREIGN}, {}, 2),
        ({"root": PASSED, "replay-parity": FOREIGN}, {"exempt": "by design"}, 0),
        ({"replay-parity": FOREIGN, "ar-replay-parity": PASSED}, {"host": "unirl"}, 0),
        ({"root": PASSED, "replay-parity": FOREIGN, "ar-replay-parity": FOREIGN}, {"host": "unirl"}, 2),
        ({"imports": FAILED, "replay-parity": None}, {}, 1),
        ({"imports": FAILED, "replay-parity": None}, {"known_failures": {"imports": "needs a GPU"}}, 0),
        ({"root": PASSED, "other": REFUSED, "replay-parity": None}, {}, 2),
        ({"root": PASSED, "other": REFUSED, "replay-parity": None}, {"exempt": "by design"}, 0),
        ({"imports": REFUSED, "replay-parity": None}, {"exempt": "by design"}, 2),
        ({"root": FAILED, "other": REFUSED}, {"exempt": "by design"}, 1),
        ({"root": FAILED, "other": REFUSED}, {}, 1),
    ],
)
def test_exit_status(outcomes, settings, code):
    assert report(progress(outcomes, **settings)).exit_code == code


def test_a_package_that_could_not_run_outranks_anothers_failure():
    assert report(progress(dict(root=FAILED)), progress(dict(root=REFUSED))).exit_code == 2


def test_a_known_fault_that_both_sides_share_does_not_hide_that_they_differ():
    outcomes = dict.fromkeys(["prompt-embeddings", "sde-step", "replay-parity"], FAILED)
    found = report(progress(outcomes, known_failures={"prompt-embeddings": "another template, on purpose"}))
    assert [result.status for result in found.packages[0].results] == ["known", "skipped", "failed"]
    assert found.exit_code == 1
