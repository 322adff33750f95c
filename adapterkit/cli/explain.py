"""`adapterkit explain`."""

from pathlib import Path
from typing import Annotated

import typer

from adapterkit.terminal import printable


def explain(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A contract. Without one, all are listed.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a reference page.")] = False,
) -> None:
    """List the contracts, or explain one. The current project's own contracts are included."""
    from adapterkit.project.settings import find_settings
    from adapterkit.verify import reference
    from adapterkit.verify.plan import catalogue, require_ids

    contracts = catalogue()
    if project := find_settings(Path.cwd()):
        settings, file = project
        contracts = catalogue(settings.contracts, [file.parent, Path.cwd()])
    if id is not None:
        require_ids([id], "explain")
        contracts = [contract for contract in contracts if contract.id == id]
    if markdown:
        page = reference.markdown(contracts)
    else:
        page = reference.listing(contracts) if id is None else reference.explanation(contracts[0])
    typer.echo(printable(page))
