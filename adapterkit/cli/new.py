"""`adapterkit new`"""

from pathlib import Path
from typing import Annotated

import typer


def new(
    name: str,
    like: Annotated[str | None, typer.Option()] = None,
    out: Annotated[Path, typer.Option()] = Path(),
    force: Annotated[bool, typer.Option("--force")] = False,
) -> None:
    from adapterkit.reference_models.twins.profile import stored_profile
    from adapterkit.scaffold import plan, verl_omni
    from adapterkit.scaffold.target import Target

    target = Target(name, out, f"adapterkit new {name}")
    family = like or ("QwenImageEditPlusPipeline" if target.suggests_editing else "QwenImagePipeline")
    files = verl_omni.files(target, stored_profile(family, target.suggests_editing))
    plan.outcomes(out, files, force)
    plan.write(out, files)
