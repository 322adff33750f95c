"""`adapterkit new`."""

import shlex
import tempfile
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from adapterkit.errors import CannotRun
from adapterkit.terminal import one_line

if TYPE_CHECKING:
    from adapterkit.scaffold.draft import Draft

TRIAL_CONTRACTS = (
    "prompt-embeddings",
    "rollout-parity",
    "noise-free",
    "decoded-output",
    "replay-parity",
    "replay-transition",
    "knobs",
    "lora-sync",
)


class Host(str, Enum):
    verl_omni = "verl-omni"
    unirl = "unirl"


class Mode(str, Enum):
    text = "text"
    edit = "edit"


def new(
    name: Annotated[str, Argument(help="The `_class_name` in the checkpoint's model_index.json.")],
    like: Annotated[str | None, Option(metavar="ARCH", help="Start from this reference family.")] = None,
    source: Annotated[
        str | None, Option("--from", metavar="CHECKPOINT", help="Trace the pipeline of this folder or Hub id.")
    ] = None,
    pipeline: Annotated[str | None, Option(metavar="module:Class", help="Your own diffusers pipeline.")] = None,
    rollout_base: Annotated[str | None, Option(metavar="module:Class", help="Its port to vLLM-Omni.")] = None,
    profile: Annotated[Path | None, Option(metavar="FILE", help="A corrected profile, in place of a trace.")] = None,
    extends: Annotated[
        str | None, Option(metavar="module:Class", help="A text-to-image training adapter to add the condition to.")
    ] = None,
    mode: Annotated[Mode | None, Option(help="For a pipeline that works with and without an image.")] = None,
    host: Annotated[Host, Option(help="The RL framework.")] = Host.verl_omni,
    out: Annotated[Path, Option(metavar="DIR", help="The project's root, or a checkout of the host.")] = Path(),
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be written.")] = False,
    force: Annotated[bool, Option("--force", help="Overwrite existing files, and keep copies.")] = False,
) -> None:
    """Write a working adapter package, with its test, data converter and launch recipe."""
    from adapterkit.scaffold import git, plan
    from adapterkit.scaffold.draft import draft, package_dir
    from adapterkit.scaffold.request import Request

    host_name = "unirl" if host is Host.unirl else Request.host
    made = draft(
        Request(name, out, like, source, pipeline, rollout_base, profile, extends, mode and mode.value, host_name)
    )
    files = made.files()
    files |= git.exceptions(out, files)
    outcomes = plan.outcomes(out, files, force)
    if made.is_untried:
        _try_out(made)
    backup_folder = plan.backup_folder(out)
    backups = plan.backups(out, outcomes, backup_folder)
    if not dry_run:
        plan.write(out, backups | {path: file for path, file in files.items() if outcomes[path] != "identical"})
    listing = [f"{outcome:>10}  {out / path}" for path, outcome in outcomes.items()]
    if backups:
        listing += ["", f"A copy of each overwritten or removed file goes to {out / backup_folder}"]
    # A checkout holds many other packages.
    package = package_dir(made.request)
    checked = out if package.parent == Path() else out / package
    verify = shlex.join(["adapterkit", "verify", *([str(checked)] if checked != Path() else [])])
    ending = "Dry run: nothing was written." if dry_run else f"Next: {verify}"
    for line in [*made.notes, *[""] * bool(made.notes), *listing, "", ending]:
        typer.echo(one_line(line))


def _try_out(made: "Draft") -> None:
    """Refuse a traced package whose rollout or replay departs from the stock pipeline."""
    from adapterkit.scaffold import plan
    from adapterkit.verify.options import Options
    from adapterkit.verify.runner import verify

    with tempfile.TemporaryDirectory() as scratch:
        plan.write(Path(scratch), made.standalone(Path(scratch)).files())
        report = verify([Path(scratch)], Options(select=TRIAL_CONTRACTS, examples=2))
    failures = [f"{each.id}: {each.message}\n{each.evidence}" for each in report.results if each.status == "failed"]
    if made.profile and (problems := failures or report.errors):
        typer.echo(made.profile.to_json(), nl=False)
        raise CannotRun(
            f"the package traced from {made.profile.pipeline} does not agree with it, so nothing was written. "
            f"If the profile on standard output is at fault, correct it and pass it as --profile FILE.\n"
            f"{problems[0].strip()}"
        )
