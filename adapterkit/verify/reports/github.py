"""Workflow commands, which GitHub Actions shows as annotations on the pull request."""

from adapterkit.terminal import one_line, printable
from adapterkit.verify.reports import text
from adapterkit.verify.results import Report

_IN_MESSAGE = str.maketrans({"%": "%25", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def render(report: Report) -> str:
    lines = []
    for package in report.packages:
        lines.append(_command("notice", text.header(package, report.device, report.seed), title="adapterkit"))
        for result in package.results:
            place = {"file": result.file or f"{package.path}/__init__.py", "line": str(result.line or 1)}
            title = f"{package.name}: {result.id}"
            if result.status == "failed":
                lines.append(
                    _command("error", f"{result.message}\n\n{text.details(result, package)}", **place, title=title)
                )
            elif result.status == "known":
                lines.append(
                    _command("warning", f"known failure ({result.reason}): {result.message}", **place, title=title)
                )
        lines += [_command("notice", f"refused {refusal}", title=package.name) for refusal in package.refused]
    lines += [_command("error", error, title="adapterkit could not run") for error in report.errors]
    return "\n".join([*lines, text.summary(report)])


def _command(name: str, message: str, **properties: str) -> str:
    listed = ",".join(f"{key}={one_line(value).translate(_IN_PROPERTY)}" for key, value in properties.items())
    return f"::{name} {listed}::{printable(message).translate(_IN_MESSAGE)}"
