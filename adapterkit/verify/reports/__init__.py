"""The report formats. They lay results out and judge nothing."""

from collections.abc import Callable

from adapterkit.verify.reports import github, junit, text
from adapterkit.verify.results import Report

FORMATS: dict[str, Callable[[Report], str]] = {
    "text": text.render,
    "json": Report.to_json,
    "junit": junit.render,
    "github": github.render,
}
