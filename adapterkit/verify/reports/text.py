"""The report for people. The other formats reuse its account of a failure."""

import textwrap
from collections import Counter
from collections.abc import Mapping

from adapterkit.terminal import one_line, printable
from adapterkit.verify.results import PackageReport, Report, Result

_LABEL_WIDTH = 15
_LISTED_IDS = 6


def render(report: Report) -> str:
    sections = []
    for package in report.packages:
        blocks = [failure(result, package) for result in package.results if result.status == "failed"]
        lines = "\n".join(notes(package))
        title = header(package, report.device, report.seed)
        sections.append("\n\n".join([title, *blocks, lines]) if blocks else f"{title}\n{lines}")
    return "\n\n".join([*(section.rstrip() for section in sections), summary(report)])


def overview(report: Report) -> str:
    """The report without its failures' details."""
    lines = []
    for package in report.packages:
        lines.append(header(package, report.device, report.seed))
        lines += [f"  failed {result.id}" for result in package.results if result.status == "failed"]
        lines += notes(package)
    return "\n".join([*lines, summary(report)])


def header(package: PackageReport, device: str, seed: int) -> str:
    return one_line(f"{package.name} | {package.description} | {device} | seed {seed}")


def failure(result: Result, package: PackageReport) -> str:
    headline = f"FAILED {result.id}: {_hanging(printable(result.message), 2)}"
    return f"{headline}\n\n{textwrap.indent(details(result, package), '  ')}"


def details(result: Result, package: PackageReport) -> str:
    place = f"{result.file}:{result.line}, {result.function}" if result.line else result.file
    account = {
        "Smallest case": result.case,
        "Why it matters": result.why,
        "Likely in": "" if result.traceback else place,
        "Your frames": result.traceback,
        "Last output": result.output,
        "Fix": result.remedy,
        "Also blocks": _listed(_blocked(result, package)),
    }
    commands = {"Reproduce": result.reproduce, "Read more": f"adapterkit explain {result.id}"}
    paragraphs = [result.evidence.strip("\n"), _table(account), _table(commands)]
    return printable("\n\n".join(filter(None, paragraphs)))


def notes(package: PackageReport) -> list[str]:
    """A line for each known failure, each reason to skip and each refusal."""
    lines = []
    skipped: dict[str, list[str]] = {}
    for result in package.results:
        if result.status == "known":
            blocked = _listed(_blocked(result, package))
            lines.append(f"known {result.id}: {result.message} ({result.reason})" + (blocked and f"; blocks {blocked}"))
        elif result.status == "skipped" and not result.blocked_by:
            skipped.setdefault("could not run" if result.error else result.message, []).append(result.id)
    for reason, ids in skipped.items():
        lines.append(f"skipped {_listed(ids)}: {reason}")
    lines += [f"refused {refusal}" for refusal in package.refused]
    return [f"  {one_line(line)}" for line in lines]


def summary(report: Report) -> str:
    counts = Counter(result.status for result in report.results)
    parts = [f"{counts[status]} {status}" for status in ("failed", "passed", "known", "skipped") if counts[status]]
    return f"{', '.join(parts) or 'nothing checked'} in {report.seconds:.1f} s"


def _blocked(result: Result, package: PackageReport) -> list[str]:
    return [other.id for other in package.results if other.blocked_by == result.id]


def _listed(ids: list[str]) -> str:
    more = len(ids) - _LISTED_IDS
    return ", ".join(ids[:_LISTED_IDS]) + (f" and {more} more" if more > 0 else "")


def _table(rows: Mapping[str, str | None]) -> str:
    return "\n".join(f"{label:{_LABEL_WIDTH}}{_hanging(text, _LABEL_WIDTH)}" for label, text in rows.items() if text)


def _hanging(text: str, width: int) -> str:
    return text.replace("\n", "\n" + " " * width)
