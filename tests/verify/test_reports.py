import json
import unicodedata
from xml.etree import ElementTree

from hypothesis import example, given
from hypothesis import strategies as st

from adapterkit.verify.reports import FORMATS
from adapterkit.verify.results import PackageReport, Report, Result

AWKWARD = "[red]{{ x }} $(id) '\"<&]]> 100%0A a,b::c \x1b[2J\x00\r\n::error::\u202e\udcff 模型"


def report_with(text="plain"):
    results = (
        Result(text, "holds", "passed"),
        Result(text, "breaks", "failed", text, evidence=text, case=text, file=text, line=7, output=text),
        Result(text, "follows", "skipped", "blocked by breaks", blocked_by="breaks"),
        Result(text, "accepted", "known", text, reason=text),
        Result(text, "foreign", "skipped", text),
        Result(text, "unrun", "skipped", text, error=True),
    )
    return Report((PackageReport(text, text, f"tiny {text}", results),), seed=3, device="cpu", seconds=1.0)


def test_text_gives_each_cause_one_headline():
    text = FORMATS["text"](report_with())

    assert text.startswith("plain | tiny plain | cpu | seed 3\n\nFAILED breaks: plain\n")
    assert text.count("FAILED") == 1
    assert "Also blocks    follows" in text
    assert "skipped foreign: plain" in text
    assert text.endswith("1 failed, 1 passed, 1 known, 3 skipped in 1.0 s")


def test_junit_counts_each_status():
    root = ElementTree.fromstring(FORMATS["junit"](report_with()))

    outcomes = {case.get("name"): [child.tag for child in case] for case in root.iter("testcase")}
    assert outcomes == {
        "holds": [],
        "breaks": ["failure"],
        "follows": ["skipped"],
        "accepted": ["skipped"],
        "foreign": ["skipped"],
        "unrun": ["error"],
    }
    assert [root[0].get(count) for count in ("tests", "failures", "errors", "skipped")] == ["6", "1", "1", "3"]


def test_github_escapes_its_own_syntax():
    error = FORMATS["github"](report_with("a,b:c%")).splitlines()[1]

    assert error.startswith("::error file=a%2Cb%3Ac%25,line=7,title=a%2Cb%3Ac%25%3A breaks::a,b:c%25%0A")


def test_every_format_names_the_model():
    assert all("tiny plain" in render(report_with()) for render in FORMATS.values())


@given(st.text(st.characters(), min_size=1))
@example(AWKWARD)
def test_text_stays_text(text):
    report = report_with(text)
    pages = {name: render(report) for name, render in FORMATS.items()}

    for page in pages.values():
        assert not {each for each in page if unicodedata.category(each) in ("Cc", "Cs")} - set("\n\t")
    assert len(ElementTree.fromstring(pages["junit"]).findall(".//testcase")) == 6
    commands = [line.partition(" ")[0] for line in pages["github"].splitlines()]
    assert commands == ["::notice", "::error", "::warning", "::error", "1"]


def test_json_carries_the_whole_report():
    report = report_with(AWKWARD)

    assert Report.from_json(report.to_json()) == report
    assert json.loads(report.to_json())["exit_code"] == 1
