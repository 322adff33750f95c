"""`verify` as a process: its streams and its exit status."""

import time
from collections.abc import Sequence
from pathlib import Path

from adapterkit.errors import CannotRun
from adapterkit.hosts.imports import fast_imports
from adapterkit.verify.destination import Destination
from adapterkit.verify.options import Options


def run(paths: Sequence[Path], options: Options, format: str, output: Path | None, watching: bool) -> int:
    started = time.monotonic()
    if watching and format != "text" and not output:
        raise CannotRun(f"--watch prints text as it goes, so --format {format} needs --output FILE")
    with Destination(format, output, options) as destination:
        destination.show_status("Loading the libraries")
        with fast_imports():
            from adapterkit.verify.runner import verify
            from adapterkit.verify.watch import Watch

        if watching:
            Watch(paths, options, destination).run()
        report = verify(paths, options, started, destination.show_progress)
        destination.deliver(report)
    return report.exit_code
