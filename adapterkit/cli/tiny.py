"""`adapterkit tiny`"""

from pathlib import Path
from typing import Annotated

import typer


def tiny(
    source: Annotated[str, typer.Argument(help="A pipeline's class name, a checkpoint folder or a Hub id.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the twin.")],
) -> None:
    """Write a tiny twin: the real classes, flags and tokenizers, with little depth and width and random weights."""
    from adapterkit.reference_models.twins.build import write_twin

    write_twin(source, out)
    typer.echo(f"Wrote a tiny twin of {source!r} to {str(out)!r}")
