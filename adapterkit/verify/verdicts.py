"""Turn outcomes into results: one headline for each cause, with known failures and exemptions applied."""

import linecache
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from adapterkit.contracts import CONTRACTS
from adapterkit.project.frames import Frame
from adapterkit.verify import unique_key
from adapterkit.verify.options import Options
from adapterkit.verify.outcome import Outcome
from adapterkit.verify.plan import Job, causes, narrowed, shorten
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
    rivals = _rivals(progress, everyone)
    if unique_key.ID in outcomes:
        outcomes[unique_key.ID] = _among_rivals(outcomes[unique_key.ID], progress, rivals)
    rival_paths = [each.job.package.path for each in rivals]

    results = []
    for id, outcome in outcomes.items():
        paths = [job.package.path, *(rival_paths if id == unique_key.ID else [])]
        result = _result(job, id, outcome, _headline(id, outcomes, job.package.known_failures))
        if result.status in ("failed", "known"):
            result = replace(result, reproduce=_command(paths, options, id, outcome))
        if id in job.contracts or result.status in ("failed", "known"):
            results.append(result)
    description = progress.description or f"host {job.package.host} | no model was loaded"
    return PackageReport(job.name, shorten(job.package.path), description, tuple(results))


def _in_order(progress: Progress) -> dict[str, Outcome]:
    """The outcome of every selected contract, in the registry's order."""
    outcomes = dict.fromkeys(progress.job.contracts, Outcome("cannot run", "it never ran")) | progress.outcomes
    comparisons = [id for id in COMPARISONS if id in outcomes]
    if {outcomes[id].kind for id in comparisons} == {"not applicable"} and _all_comparisons_selected(progress.job):
        reason = f"rollout and replay were never compared: {outcomes[comparisons[0]].message}"
        outcomes[comparisons[0]] = replace(outcomes[comparisons[0]], kind="cannot run", message=reason)
    return {id: outcomes[id] for id in CONTRACTS if id in outcomes}


def _rivals(progress: Progress, everyone: Sequence[Progress]) -> dict[Progress, unique_key.Key]:
    """The other packages of the run that register one of this package's keys, each with such a key."""
    return {
        other: key
        for other in everyone
        if other is not progress
        and (key := unique_key.shared_key(progress.job.package, progress.keys, other.job.package, other.keys))
    }


def _among_rivals(outcome: Outcome, progress: Progress, rivals: Mapping[Progress, unique_key.Key]) -> Outcome:
    """The outcome of `unique-key`, given the other packages of the run."""
    clashes = [
        f"{rival.job.name} also registers {key}"
        for rival, key in rivals.items()
        if not unique_key.came_first(progress.job.package.module, rival.job.package.module)
    ]
    if outcome.kind == "passed" and clashes:
        return Outcome("failed", "; ".join(clashes))
    displaced = outcome.kind == "not applicable" and progress.keys
    if displaced and not rivals:  # The package at fault is not in this run, to fail it.
        return replace(outcome, kind="cannot run")
    return outcome


def _all_comparisons_selected(job: Job) -> bool:
    return all(id in job.contracts for id in COMPARISONS if id in CONTRACTS and job.package.host in CONTRACTS[id].hosts)


def _headline(id: str, outcomes: Mapping[str, Outcome], known: Collection[str]) -> str:
    """The contract whose failure this one's is reported under: itself, if nothing else explains it."""
    seen = [id]
    while (cause := _explanation(seen[-1], outcomes, known)) and cause not in seen:
        seen.append(cause)
    return seen[-1] if cause is None else min(seen[seen.index(cause) :], key=list(outcomes).index)


def _explanation(id: str, outcomes: Mapping[str, Outcome], known: Collection[str]) -> str | None:
    """Known failures take no part in folding, so a failure is only ever folded under one that fails the run."""
    outcome = outcomes[id]
    failed = [other for other, each in outcomes.items() if each.kind == "failed" and other not in known]
    if id not in failed:
        return outcome.blocked_by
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
        result = replace(result, blocked_by=headline)
        if outcome.kind == "failed":
            return replace(result, message=f"fails too, and is folded under {headline}: {outcome.message}")
        if headline not in package.known_failures:
            return replace(result, message=f"blocked by {headline}")
        result = replace(result, message=f"the known failure of {headline} keeps the other contracts from running")
    if outcome.kind in ("cannot run", "blocked"):
        if package.exempt:
            return replace(result, message=f"exempt: {package.exempt} ({result.message})", reason=package.exempt)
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
        remedy=outcome.remedy or contract.remedy,
        traceback="\n".join(map(_describe, list(dict.fromkeys(outcome.stack))[-_SHOWN_FRAMES:])),
        output="\n".join(outcome.output.strip().splitlines()[-_SHOWN_OUTPUT_LINES:]),
    )


def _describe(frame: Frame) -> str:
    linecache.checkcache(frame.file)
    source = linecache.getline(frame.file, frame.line).strip()
    return f"{shorten(Path(frame.file))}:{frame.line}, in {frame.function}\n    {source}".rstrip()


def _command(paths: Sequence[Path], options: Options, id: str, outcome: Outcome) -> str:
    shown = [f"./{path}" if path.startswith("-") else path for path in map(shorten, paths)]
    options = narrowed(replace(options, case=outcome.case_argument or options.case), [id])
    return shlex.join(["adapterkit", "verify", *shown, *options.arguments()])
