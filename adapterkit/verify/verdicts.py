"""Turn outcomes into results: one headline for each cause, with known failures and exemptions applied."""

import linecache
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from adapterkit.contracts import CONTRACTS
from adapterkit.project.frames import Frame
from adapterkit.verify import unique_key
from adapterkit.verify.options import Options
from adapterkit.verify.outcome import Outcome
from adapterkit.verify.plan import IMPORTS, Job, causes, shorten
from adapterkit.verify.progress import Progress
from adapterkit.verify.results import PackageReport, Result

COMPARISONS = ("replay-parity", "ar-replay-parity")
"""A package is not verified until one of these has compared its rollout with its replay."""

_SHOWN_FRAMES = 8
_SHOWN_OUTPUT_LINES = 10


def judge(progress: Progress, everyone: Sequence[Progress], options: Options) -> PackageReport:
    """The package's results so far."""
    job = progress.job
    outcomes = _in_order(progress)
    rivals = unique_key.rivals(job.name, {each.job.name: each.keys for each in everyone})
    if rivals and outcomes.get(unique_key.ID, Outcome("blocked")).kind == "passed":
        clashes = (f"{name} also registers {key}" for name, key in rivals.items())
        outcomes[unique_key.ID] = Outcome("failed", "; ".join(clashes))
    rival_paths = [each.job.package.path for each in everyone if each.job.name in rivals]

    results = []
    for id, outcome in outcomes.items():
        paths = [job.package.path, *(rival_paths if id == unique_key.ID else [])]
        result = _result(job, id, outcome, _headline(id, outcomes))
        if result.status in ("failed", "known"):
            result = replace(result, reproduce=_command(paths, replace(options, select=(id,), ignore=()), outcome))
        if id in job.contracts or result.status in ("failed", "known"):
            results.append(result)
    description = progress.description or f"host {job.package.host} | no model was loaded"
    return PackageReport(job.name, shorten(job.package.path), description, tuple(results))


def _in_order(progress: Progress) -> dict[str, Outcome]:
    """The outcomes in the registry's order. What never ran shares the fate of what stopped the package."""
    outcomes = dict(progress.outcomes)
    if progress.stopped:
        refusal = next((each for each in outcomes.values() if each.kind == "cannot run"), None)
        fate = Outcome("cannot run", refusal.message) if refusal else Outcome("blocked", blocked_by=IMPORTS)
        outcomes = dict.fromkeys(progress.job.contracts, fate) | outcomes
    comparisons = [id for id in COMPARISONS if id in outcomes]
    if {outcomes[id].kind for id in comparisons} == {"not applicable"} and _all_comparisons_selected(progress.job):
        reason = outcomes[comparisons[0]].message
        outcomes[comparisons[0]] = Outcome("cannot run", f"rollout and replay were never compared: {reason}")
    return {id: outcomes[id] for id in CONTRACTS if id in outcomes}


def _all_comparisons_selected(job: Job) -> bool:
    return all(id in job.contracts for id in COMPARISONS if id in CONTRACTS and job.package.host in CONTRACTS[id].hosts)


def _headline(id: str, outcomes: Mapping[str, Outcome]) -> str:
    """The contract whose failure this one's is reported under: itself, if nothing else explains it."""
    seen = [id]
    while (cause := _explanation(seen[-1], outcomes)) and cause not in seen:
        seen.append(cause)
    headline = seen[-1] if cause is None else min(seen[seen.index(cause) :], key=list(outcomes).index)
    # Folded under a known failure, a second fault would pass unseen.
    return id if outcomes[id].kind == "failed" and headline in CONTRACTS[id].despite else headline


def _explanation(id: str, outcomes: Mapping[str, Outcome]) -> str | None:
    outcome = outcomes[id]
    if outcome.kind != "failed":
        return outcome.blocked_by
    failed = [other for other, each in outcomes.items() if each.kind == "failed"]
    explaining = causes(id)
    alike = [
        other
        for other in failed[: failed.index(id)]
        if outcome.signature and outcomes[other].signature == outcome.signature and id not in causes(other)
    ]
    return next(iter([other for other in failed if other in explaining] + alike), None)


def _result(job: Job, id: str, outcome: Outcome, headline: str) -> Result:
    package = job.package
    result = Result(
        job.name, id, "skipped", outcome.message, seconds=round(outcome.seconds, 3), refused=outcome.refused
    )
    known = package.known_failures.get(id)
    if headline != id:
        return replace(result, message=f"blocked by {headline}", blocked_by=headline)
    if outcome.kind == "cannot run":
        if package.exempt:
            return replace(result, message=f"exempt: {package.exempt} ({outcome.message})", reason=package.exempt)
        return replace(result, error=True)
    if outcome.kind == "failed":
        return replace(_with_details(result, outcome), status="known" if known else "failed", reason=known)
    if outcome.kind == "passed" and known:
        return replace(
            result,
            status="failed",
            message=f"passes, but is still listed as a known failure ({known})",
            remedy=f"Remove {id} from the known-failures that apply to {package.name}.",
            file=shorten(package.pyproject) if package.pyproject else None,
        )
    if outcome.kind == "passed":
        return replace(result, status="passed", message=CONTRACTS[id].summary)
    return result


def _with_details(result: Result, outcome: Outcome) -> Result:
    contract = CONTRACTS[result.id]
    if outcome.place:
        file, line, function = outcome.place
        result = replace(result, file=shorten(Path(file)), line=line, function=function)
    return replace(
        result,
        evidence=outcome.evidence,
        case=outcome.case,
        why=contract.why,
        remedy=contract.remedy,
        traceback="\n".join(map(_describe, list(dict.fromkeys(outcome.stack))[-_SHOWN_FRAMES:])),
        output="\n".join(outcome.output.strip().splitlines()[-_SHOWN_OUTPUT_LINES:]),
    )


def _describe(frame: Frame) -> str:
    linecache.checkcache(frame.file)
    source = linecache.getline(frame.file, frame.line).strip()
    return f"{shorten(Path(frame.file))}:{frame.line}, in {frame.function}\n    {source}".rstrip()


def _command(paths: Sequence[Path], options: Options, outcome: Outcome) -> str:
    shown = [f"./{path}" if path.startswith("-") else path for path in map(shorten, paths)]
    options = replace(options, case=outcome.case_argument or options.case)
    return shlex.join(["adapterkit", "verify", *shown, *options.arguments()])
