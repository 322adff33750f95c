import json
import re
from pathlib import Path

import pytest

from adapterkit import hosts
from adapterkit.contracts import CONTRACTS, NotApplicable, Violation
from adapterkit.contracts.cases import DEFAULT_EXAMPLES, drawn
from adapterkit.contracts.subject import Subject
from adapterkit.hosts.policy import Setup
from adapterkit.project.discovery import find_packages
from adapterkit.reference_models.twins.families import FAMILIES
from tests.corpus.edits import write_package
from tests.corpus.faults import FAULTS
from tests.corpus.variations import VARIATIONS
from tests.forking import in_fork, run_cli

pytestmark = pytest.mark.usefixtures("engine")
each_fault = pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)

ROWS = {"R": 2, "C": 5, "S": 4, "T": 2, "K": 5, "B": 5, "U": 5, "D": 4, "E": 5, "N": 4, "Y": 5, "G": 5, "W": 6, "M": 5}
ALL_ROWS = {f"{kind}{number + 1}" for kind, count in {**ROWS, "O": 5}.items() for number in range(count)}


def verify(package, *options):
    finished = run_cli("verify", package, "--format", "json", *options)
    results = json.loads(finished.stdout)["results"]
    return finished.code, [result for result in results if result["status"] == "failed"]


@each_fault
def test_the_contract_that_names_the_cause_rejects_the_fault(fault, tmp_path):
    code, failures = verify(write_package(tmp_path, fault.edits, fault.like), "--select", fault.contract)
    assert code == 1
    assert [failure["id"] for failure in failures] == [fault.contract]
    assert fault.says in f"{failures[0]['message']} {failures[0].get('evidence')}"


@pytest.mark.full
@each_fault
def test_the_whole_suite_gives_the_fault_one_headline(fault, tmp_path):
    code, failures = verify(write_package(tmp_path, fault.edits, fault.like))
    [headline] = [failure["id"] for failure in failures]
    assert code == 1 and headline in fault.headlines


@pytest.mark.full
@pytest.mark.parametrize("fault", [f for f in FAULTS if CONTRACTS[f.contract].shares_trials], ids=lambda f: f.name)
def test_the_verdict_does_not_hang_on_the_seed(fault, tmp_path):
    """The other contracts have fixed cases, which no seed changes."""
    package = write_package(tmp_path, fault.edits, fault.like)
    assert [verify(package, "--select", fault.contract, "--seed", seed)[0] for seed in range(1, 5)] == [1] * 4


@pytest.mark.parametrize(
    "name",
    [
        name
        if name in ("its own loop", "CFG in one batched call", "cross-attention")
        else pytest.param(name, marks=pytest.mark.full)
        for name in VARIATIONS
    ],
)
def test_a_sound_variation_raises_no_alarm(name, tmp_path):
    assert verify(write_package(tmp_path, *VARIATIONS[name])) == (0, [])


def check_twenty_seeds(package_path, workdir):
    """A seed changes only the drawn cases, so one loaded package serves for all."""
    packages = find_packages([package_path])
    hosts.preload(packages, "cpu")
    subject = Subject(Setup(packages[0], workdir))
    subject.drawn_cases = [case for seed in range(20) for case in drawn(seed, DEFAULT_EXAMPLES)]
    for contract in CONTRACTS.values():
        if contract.shares_trials and "verl-omni" in contract.hosts:
            try:
                contract.check(subject)
            except NotApplicable:
                continue
            except Violation as violation:
                return f"{contract.id}: {violation.message}; {violation.evidence}; {violation.case.argument}"
    return None


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_no_seed_raises_an_alarm_on_a_generated_package(family, tmp_path):
    assert in_fork(check_twenty_seeds, write_package(tmp_path, [], family), tmp_path) is None


def test_every_contract_has_a_package_that_trips_it():
    tested_elsewhere = {"wired", "unique-key"}
    ours = {id for id, each in CONTRACTS.items() if "verl-omni" in each.hosts and not id.startswith("data-")}
    assert ours - tested_elsewhere == {fault.contract for fault in FAULTS}


def test_every_shipped_fault_is_in_the_corpus_or_accounted_for():
    page = (Path(__file__).parents[2] / "docs" / "faults.md").read_text()
    excused = set(re.findall(r"^\| ([A-Z]\d) \|", page.partition("## Faults that no adapter holds")[2], re.MULTILINE))
    assert {fault.name.split()[0] for fault in FAULTS} & ALL_ROWS == ALL_ROWS - excused
