"""verl's helpers for the process that an adapter runs in: its device, its event loop and a stopwatch."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def get_device_name() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def get_device_id() -> int | str:
    """What `Tensor.to` takes for this process's device."""
    return torch.cuda.current_device() if torch.cuda.is_available() else "cpu"


def get_event_loop() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_event_loop()
    except RuntimeError:
        asyncio.set_event_loop(asyncio.new_event_loop())
        return asyncio.get_event_loop()


@contextmanager
def simple_timer(name: str, timing_raw: dict[str, float]) -> Iterator[None]:
    """Add the seconds that the block takes to `timing_raw[name]`."""
    start = time.perf_counter()
    yield
    timing_raw[name] = timing_raw.get(name, 0) + time.perf_counter() - start
