"""How a run that cannot go on is put into words."""

import errno
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from adapterkit.errors import CannotRun
from adapterkit.hosts.policy import Unsupported
from adapterkit.project import frames
from adapterkit.project.dependencies import missing_dependency
from adapterkit.project.package import Package
from adapterkit.reference_models.flowgrpo.folder import RunFolder


class TrainingFailed(Exception):
    """A training check failed, or the user's code did: exit status 1. The message names the cause."""


@contextmanager
def explained(package: Package, folder: RunFolder) -> Iterator[None]:
    """Turn whatever ends the run into one message."""
    try:
        yield
    except (CannotRun, TrainingFailed, KeyboardInterrupt):
        raise
    except Unsupported as error:
        raise CannotRun(str(error)) from error
    except BaseException as error:
        if is_out_of_memory(error):
            advice = "lower --batch-size or the image size, or pass --gradient-checkpointing"
            raise CannotRun(f"out of memory: {advice}. {folder.how_to_resume()}") from error
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise CannotRun(f"the disk is full: {error}. {folder.how_to_resume()}") from error
        if missing := missing_dependency(error, package):
            raise CannotRun(missing) from error
        raise TrainingFailed(describe(error, package)) from error


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


def describe(error: BaseException, package: Package) -> str:
    """The error with the user's own frames or, if it passed through none, the frame that raised it."""
    stack = frames.of_exception(error)
    own = [frame for frame in stack if frames.is_users(frame, package)]
    return with_frames(f"{type(error).__name__}: {error}", own or stack[-1:])


def with_frames(message: str, stack: Iterable[frames.Frame]) -> str:
    lines = traceback.format_list([traceback.FrameSummary(*frame) for frame in stack])
    return f"{message}\n{''.join(lines)}".rstrip()
