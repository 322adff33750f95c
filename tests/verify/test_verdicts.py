"""Folding, known failures and the exit status, from given outcomes."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adapterkit.contracts import CONTRACTS, contract
from adapterkit.project.package import Package
from adapterkit.verify.options import Options
from adapterkit.verify.outcome import Outcome
from adapterkit.verify.plan import Job
from adapterkit.verify.progress import Progress, Task
from adapterkit.verify.reports import FORMATS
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
        root="known", leaf="failed", other="failed"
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
        ({"imports": FAILED, "replay-parity": None}, {"known_failures": {"imports": "needs a GPU"}}, 2),
        ({"imports": FAILED, "replay-parity": None}, {"known_failures": {"imports": "no GPU"}, "exempt": "no GPU"}, 0),
        ({"root": PASSED, "other": None}, {}, 2),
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


def test_failures_fold_under_each_other_but_never_under_a_known_one():
    raised = Outcome("failed", "KeyError", signature="line 3")
    outcomes = dict(root=raised, middle=FAILED, leaf=FAILED, other=raised)

    assert verdicts(outcomes, known_failures=dict(root="old")) == dict(
        root="known", middle="failed", leaf="middle", other="failed"
    )
    assert verdicts(outcomes, known_failures=dict(leaf="old"))["leaf"] == "known"


def test_what_cannot_run_stops_only_the_contracts_that_come_after_it():
    assert progress(dict(root=REFUSED, leaf=None, other=None)).pending == ["other"]


def test_of_two_packages_with_one_key_the_shipped_one_is_not_blamed_and_other_checkouts_do_not_count():
    def registered(name, checkout):
        package = Package(Path(checkout, name), f"verl_omni.pipelines.{name}", Path(checkout), checkout=Path(checkout))
        each = Progress(Job(name, package, ("unique-key",)))
        each.record(Task("unique-key"), Outcome("passed", keys=frozenset({("A", "flow_grpo")})))
        return each

    found = report(registered("mine", "/one"), registered("sd3_flow_grpo", "/one"), registered("apart", "/two"))

    assert [each.status for each in found.results] == ["failed", "passed", "passed"]


IDS = [id for id, each in CONTRACTS.items() if "verl-omni" in each.hosts]
ENDINGS = st.sampled_from(["violation", "exception", "crash"])


def run_to_the_end(failing, known, selected):
    """As the pool does. Returns the report, and the contracts that ran."""
    each = progress(dict.fromkeys(selected), known_failures=dict.fromkeys(known, "accepted"))
    task, ran = Task("imports"), set()
    while task:
        ending = failing.get(task.contract)
        ran.add(task.contract)
        signature = None if ending == "violation" else ending
        each.record(task, Outcome("failed", ending, signature=signature) if ending else PASSED)
        if ending == "crash":
            each.block_after(task.contract)
        task = each.take("worker", alone=True)
    return report(each), ran


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(IDS), ENDINGS, max_size=8), st.data())
def test_the_status_is_0_only_if_every_failure_is_itself_listed(failing, data):
    few = st.sets(st.sampled_from([*failing, *IDS[:3]]), max_size=2)
    known = set(failing) ^ data.draw(few, "wrongly listed or left out")
    ignored = data.draw(few, "ignored")
    selected = [id for id in IDS if id not in ignored]

    found, ran = run_to_the_end(failing, known, selected)

    checked = {"imports", *selected}
    listed_exactly = set(failing) & checked == known & checked
    assert (found.exit_code == 0) == (listed_exactly and ran == checked)
    assert (found.exit_code == 1) == (set(failing) & ran != known & ran)
    junit = ElementTree.fromstring(FORMATS["junit"](found))
    assert (junit.get("failures") == junit.get("errors") == "0") == (found.exit_code == 0)
    assert ("::error" not in FORMATS["github"](found)) == (found.exit_code == 0)
