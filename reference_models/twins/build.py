"""Write the tiny twin of a checkpoint: its classes, flags and tokenizers, with little depth and width."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.checkpoint import INDEX, Checkpoint, read_checkpoint, weightless_files
from adapterkit.reference_models.twins.configs import write_json
from adapterkit.reference_models.twins.families import FAMILIES
from adapterkit.reference_models.twins.sizes import without_stale_keys
from adapterkit.reference_models.twins.trimming import fill_gaps


def write_twin(source: str, out: Path, *, class_name: str | None = None) -> None:
    """`source` is a family, a checkpoint folder or a Hub id. `class_name` replaces its `_class_name`."""
    with _all_or_nothing(out) as twin, _original(source) as checkpoint:
        # Imported late, so that bad input is refused before torch loads.
        from adapterkit.reference_models.twins.loadable import check_tokenizers
        from adapterkit.reference_models.twins.models import write_models

        check_tokenizers(checkpoint)
        write_models(checkpoint.models, twin)
        for relative, file in weightless_files(checkpoint).items():
            if relative.parts[0] not in checkpoint.models:
                (twin / relative).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, twin / relative)
        for name in checkpoint.components:
            fill_gaps(twin / name)
        index = without_stale_keys(checkpoint.index)
        write_json(twin / INDEX, index | {"_class_name": class_name or checkpoint.class_name})


@contextmanager
def _original(source: str) -> Iterator[Checkpoint]:
    if source not in FAMILIES:
        if "/" not in source and not Path(source).exists():
            raise CannotRun(f"{source!r} is not a folder, a Hub id or one of the families: {', '.join(FAMILIES)}")
        yield read_checkpoint(source)
        return
    from adapterkit.reference_models.twins.stored import write_family

    with tempfile.TemporaryDirectory() as folder:
        write_family(source, Path(folder))
        yield read_checkpoint(folder)


@contextmanager
def _all_or_nothing(out: Path) -> Iterator[Path]:
    """Yield a folder to fill, whose content then moves to `out`."""
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise CannotRun(f"{out} already exists and is not an empty folder")
        target = Path(os.path.realpath(out))
        # Renaming works only within one file system.
        nearest = next(folder for folder in (target, *target.parents) if folder.exists())
        with tempfile.TemporaryDirectory(prefix=".adapterkit-", dir=nearest) as scratch:
            staged = Path(scratch, "twin")
            staged.mkdir()
            yield staged
            if nearest == target:
                # The folder itself stays, as it may be a mount point or someone's working directory.
                for entry in sorted(staged.iterdir(), key=Path.is_file):
                    entry.rename(target / entry.name)
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                staged.rename(target)
    except OSError as error:
        raise CannotRun(f"cannot write the twin to {out}: {error}") from error
