"""Import the libraries whole, but without the waste."""

import gc
import importlib.metadata
import multiprocessing
import signal
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch


@contextmanager
def fast_imports() -> Iterator[None]:
    with ExitStack() as stack:
        # Collecting garbage among millions of new, long-lived objects frees nothing.
        gc.disable()
        stack.callback(gc.enable)
        stack.callback(gc.freeze)
        if "transformers" not in sys.modules:
            stack.enter_context(patch.object(importlib.metadata, "packages_distributions", _installed().result))
        yield


@cache
def _installed() -> Future[Mapping[str, list[str]]]:
    """transformers and diffusers each spend a second listing what is installed. Another core does it, once."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), signal.signal, (signal.SIGINT, signal.SIG_IGN))
    listing = pool.submit(_list_installed)
    pool.shutdown(wait=False)
    return listing


def _list_installed() -> Mapping[str, list[str]]:
    """Work is sent to the pool by name, and by then the library's own name stands for the result."""
    return importlib.metadata.packages_distributions()
