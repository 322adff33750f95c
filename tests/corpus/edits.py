"""Make a package from a sound one by a few exact replacements."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from tests.forking import run_cli

OWN_LOOP = Path(__file__).with_name("own_loop")
INIT, TRAINING, ROLLOUT = "__init__.py", "diffusers_training_adapter.py", "vllm_omni_rollout_adapter.py"


@dataclass(frozen=True)
class Edit:
    """Replace `old` wherever it stands. Without `old`, append; without `new`, delete the file."""

    file: str
    old: str | None
    new: str | None


def rollout(old, new):
    return Edit(ROLLOUT, old, new)


def training(old, new):
    return Edit(TRAINING, old, new)


def both(old, new):
    return [rollout(old, new), training(old, new)]


def write_package(folder, edits, like=None):
    """Start from `own_loop`, or from what `new` writes for the family `like`."""
    package = folder / "my_flow_grpo"
    if like:
        written = run_cli("new", "MyPipeline", "--like", like, "--out", folder)
        assert written.code == 0, written
    else:
        shutil.copytree(OWN_LOOP, package)
    return apply_edits(package, edits)


def apply_edits(package, edits):
    for edit in edits:
        path = package / edit.file
        text = path.read_text() if path.exists() else ""
        if edit.new is None:
            path.unlink()
        elif edit.old is None:
            path.write_text(f"{text}\n{edit.new}\n")
        else:
            assert edit.old in text, edit
            path.write_text(text.replace(edit.old, edit.new))
    return package
