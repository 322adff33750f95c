"""The command line. Each command imports its heavy libraries only when it runs."""

import atexit
import os
import sys
import traceback
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from adapterkit import __version__
from adapterkit.cli import explain, new, tiny, train, verify
from adapterkit.errors import CannotRun
from adapterkit.interrupts import unwinding_on_signals
from adapterkit.terminal import printable

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (new.new, verify.verify, train.train, tiny.tiny, explain.explain):
    app.command(cls=verify.Command if command is verify.verify else None)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"adapterkit {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Write, verify and train diffusion-model adapters for VeRL-Omni and UniRL."""


def main() -> NoReturn:
    status = 2
    atexit.register(lambda: _exit_without_teardown(status))  # registered first, so that it runs last
    try:
        with unwinding_on_signals():
            app(prog_name="adapterkit")
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else status
    except CannotRun as error:
        typer.echo(f"error: {printable(str(error))}", err=True)
    except Exception:
        traceback.print_exc()  # status 1 would say that a contract failed
    sys.exit(status)


def _exit_without_teardown(status: int) -> NoReturn:
    """Freeing the libraries' objects takes seconds, and some libraries complain about each one that is left."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):  # a closed pipe
            stream.flush()
    os._exit(status)
