"""`adapterkit verify`."""

from argparse import ArgumentParser
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from adapterkit.errors import CannotRun
from adapterkit.verify.options import Options


class Format(str, Enum):
    text = "text"
    json = "json"
    junit = "junit"
    github = "github"


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing and "--help" not in args:
            _withdraw_last_report(args)
        return super().parse_args(ctx, args)


def _withdraw_last_report(args: list[str]) -> None:
    """Before the arguments are checked, so that a mistake in them leaves no earlier verdict in `--output`."""
    from adapterkit.verify.destination import Destination

    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--format", nargs="?")
    parser.add_argument("--output", nargs="?", type=Path)
    given, _ = parser.parse_known_args(args)
    format = given.format if given.format in Format.__members__ else Format.text.value
    Destination(format, given.output, Options()).withdraw("verify did not start: see its standard error")


def verify(
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="[PATH]...", help="Where to look for packages. Default: the current folder."),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="CHECKPOINT", help="A folder or Hub id. A full-size one runs as its tiny twin.")
    ] = None,
    data: Annotated[Path | None, Option(metavar="PARQUET", help="A dataset to check against the package.")] = None,
    select: Annotated[
        list[str] | None, Option(metavar="IDS", help="Run only these contracts (comma-separated, repeatable).")
    ] = None,
    ignore: Annotated[list[str] | None, Option(metavar="IDS", help="Leave these contracts out.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="Chooses the cases.")] = Options.seed,
    examples: Annotated[
        int | None, Option(min=1, max=10_000, metavar="N", help="Cases to draw, beside the fixed ones.")
    ] = None,
    case: Annotated[str | None, Option(metavar="TEXT", help="Replay the one case that a failure printed.")] = None,
    device: Annotated[str, Option(metavar="cpu|cuda", help="Where the models run.")] = Options.device,
    timeout: Annotated[
        float | None,
        Option(metavar="SECONDS", help="How long a contract may make no progress. Default: 60, and 2 per example."),
    ] = None,
    require_real_host: Annotated[
        bool, Option("--require-real-host", help="Never use the embedded VeRL-Omni host.")
    ] = False,
    full_trace: Annotated[
        bool, Option("--full-trace", help="Show whole tracebacks, with the libraries' frames.")
    ] = False,
    format: Annotated[Format, Option(help="The report's format.")] = Format.text,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write the report here, and the text report to standard error.")
    ] = None,
    watch: Annotated[bool, Option("--watch", help="Keep the libraries loaded, and check again on each save.")] = False,
) -> None:
    """Check that each package's rollout and training agree.

    Exit status: 0 all held, 1 a contract failed, 2 could not run.
    """
    from adapterkit.verify import command

    options = Options(
        model=model,
        data=data,
        select=_ids(select, "--select"),
        ignore=_ids(ignore, "--ignore"),
        seed=seed,
        examples=examples,
        case=case,
        device=device,
        timeout=timeout,
        require_real_host=require_real_host,
        full_trace=full_trace,
    )
    raise typer.Exit(command.run(paths or [Path()], options, format.value, output, watch))


def _ids(lists: list[str] | None, option: str) -> tuple[str, ...]:
    ids = tuple(",".join(lists or []).replace(",", " ").split())
    if lists and not ids:
        raise CannotRun(f"{option} names no contract")
    return ids
