"""The files of a UniRL model package: its code, a recipe, a test and its row of the support matrix."""

import os
import re
from pathlib import Path
from typing import Any

from adapterkit import __version__
from adapterkit.errors import CannotRun
from adapterkit.files import read_lines
from adapterkit.reference_models.twins.profile import Profile
from adapterkit.scaffold import pyproject, saved
from adapterkit.scaffold.plan import File, Files
from adapterkit.scaffold.render import render
from adapterkit.scaffold.target import Target, is_hub_id

CHECKOUT_MODELS = Path("unirl/models")
MATRIX = CHECKOUT_MODELS / "README.md"
MATRIX_HEAD = (
    "| Package | Model (recipe default) | Modality | Entrypoints | Engines with a recipe | Recipes | Restrictions "
    "| Status |\n|---|---|---|---|---|---|---|---|"
)
MATRIX_SECTIONS = {"diffusion": "Image diffusion", "ar": "Autoregressive"}
MAX_PROMPT_TOKENS, MAX_NEW_TOKENS = 4096, 512


def package_dir(target: Target) -> Path:
    """Where the package goes, relative to the output folder."""
    in_checkout = (target.out / CHECKOUT_MODELS / "__init__.py").is_file()
    # At the top level, a bare name could hide a library, or the user's own pipeline.
    return CHECKOUT_MODELS / target.slug if in_checkout else Path(f"{target.slug}_unirl")


def files(target: Target, profile: Profile, source: str | None = None) -> Files:
    """`source` is the checkpoint that the profile was traced from."""
    if profile.latents.layout == "video":
        raise CannotRun(f"{profile.family} makes videos, and only image pipelines can be written for UniRL")
    cfg_off = float(profile.cfg.threshold) if profile.cfg else 1.0
    modality = "Text + Image → Image" if profile.takes_images else "Text → Image"
    context = {"profile": profile, "blocks": profile.blocks, "cfg_off": cfg_off, "layout": _layout(profile)}
    return _render(target, "diffusion", modality, source, **context)


def _layout(profile: Profile) -> str | None:
    """Code for the sizes in which two rows must be equal, if the transformer is to take them in one batch."""
    prompt = profile.prompt
    any_length = (prompt.mask_argument or prompt.as_list) and all(each.form == "list" for each in profile.arguments)
    if profile.takes_images:
        return 'row["image"].size' if any_length else '(*row["image"].size, len(embeds))'
    return None if any_length else "(len(embeds),)"


def language_files(target: Target, source: str) -> Files:
    """The files for a causal language model, with the config and tokenizer from which `verify` builds its twin."""
    from adapterkit.reference_models.twins.language import open_language_checkpoint

    checkpoint = open_language_checkpoint(source)
    checkpoint.require_plain_decoder()
    positions = getattr(checkpoint.config, "max_position_embeddings", MAX_PROMPT_TOKENS + MAX_NEW_TOKENS)
    max_new_tokens = min(MAX_NEW_TOKENS, positions // 4)
    folder = saved.configs_dir(target)
    configs = saved.configs(target, folder, {Path(file.name): file for file in checkpoint.weightless_files()}, texts=[])
    entry = pyproject.with_entry(target.out, package_dir(target).name, {"model": saved.model_setting(folder)})
    package = _render(
        target,
        "ar",
        "Text → Text",
        source,
        blocks=sorted(checkpoint.outline()._no_split_modules or ()),
        has_chat_template=bool(checkpoint.tokenizer.chat_template),
        max_prompt_length=min(MAX_PROMPT_TOKENS, positions - max_new_tokens),
        max_new_tokens=max_new_tokens,
    )
    return package | configs | entry


def _render(target: Target, stage: str, modality: str, source: str | None, **context: Any) -> Files:
    folder = package_dir(target)
    # A folder of this machine is no default for anyone else.
    hub_id = source if source and is_hub_id(source) else None

    def row(readme: Path) -> str:
        return _matrix_row(target, stage, modality, hub_id, readme.parent)

    matrix = _with_row(target.out / MATRIX, stage, row(MATRIX)) if folder.parent == CHECKOUT_MODELS else None
    context |= {
        "stage": stage,
        "stem": target.stem,
        "slug": target.slug,
        "command": target.command,
        "version": __version__,
        "package_dir": folder.as_posix(),
        "module": ".".join(folder.parts),
        "hub_id": hub_id,
        "matrix_table": None if matrix else f"{MATRIX_HEAD}\n{row(folder / 'README.md')}",
    }
    edits = {MATRIX: matrix} if matrix else {}
    return render("unirl/common", context) | render(f"unirl/{stage}", context) | edits


def _matrix_row(target: Target, stage: str, modality: str, hub_id: str | None, seen_from: Path) -> str:
    folder, recipe = package_dir(target), Path("examples", stage, target.slug, f"{target.slug}_trainside.yaml")
    cells = (
        f"[`{folder.name}/`]({os.path.relpath(folder, seen_from)}/)",
        f"`{hub_id}`" if hub_id else "`PRETRAINED_MODEL` (no default)",
        modality,
        f"`train_{stage}`",
        "trainside",
        f"[`{recipe.stem}`]({os.path.relpath(recipe, seen_from)})",
        "engine-specific (trainside only); LoRA-only" + ("" if hub_id else "; checkpoint-path-required"),
        "✅",
    )
    return f"| {' | '.join(cells)} |"


def _with_row(readme: Path, stage: str, row: str) -> File | None:
    """The checkout's README with the row at the end of its table, or None if it has no such table."""
    text, newline = read_lines(readme) if readme.is_file() else ("", "\n")
    table = re.search(rf"^#+ {MATRIX_SECTIONS[stage]}.*\n(?:[^|#].*\n|\n)*((?:\|.*\n)+)", text, re.MULTILINE)
    if table is None:
        return None
    package_cell = row.partition(" | ")[0]
    rows = table[1].removesuffix("\n").split("\n")
    others = [line for line in rows if not line.startswith(package_cell)]
    text = text[: table.start(1)] + "\n".join([*others, row, ""]) + text[table.end(1) :]
    replaces = "another row for the package" if set(rows) - {*others, row} else ""
    return File(text.replace("\n", newline).encode(), is_edit=True, replaces=replaces)
