from pathlib import Path

from adapterkit.verify.plan import CONTRACTS
from tests.forking import run_cli
from tests.verify.projects import Project

PAGE = Path(__file__).parents[2] / "docs/contracts.md"


def test_the_reference_page_is_current(tmp_path):
    assert run_cli("explain", "--markdown", cwd=tmp_path).stdout == PAGE.read_text(), (
        "run: adapterkit explain --markdown > docs/contracts.md"
    )


def test_explain_lists_every_contract_and_the_projects_own(tmp_path):
    Project(tmp_path).contract("mine", after=("imports",), default=False)

    listed = run_cli("explain", cwd=tmp_path).stdout.splitlines()
    explained = run_cli("explain", "mine", cwd=tmp_path).stdout

    assert [line.split()[0] for line in listed] == [*CONTRACTS, "mine"]
    for expected in ("mine: The rule of mine.", "The harm.", "The remedy.", "imports", "--select mine"):
        assert expected in explained


def test_an_unknown_id_exits_2_with_a_guess(tmp_path):
    finished = run_cli("explain", "import", cwd=tmp_path)

    assert (finished.code, finished.stdout) == (2, "")
    assert "did you mean imports?" in finished.stderr
