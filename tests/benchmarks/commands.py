"""Time and peak memory of every command, on a small input and on one about ten times as large.

    python -m tests.benchmarks.commands [--only verify] [--repeat 3] [--peer CHECKOUT PYTHON]

Every run is a new process. Time is the median wall time. Memory is the peak, over all runs, of the proportional set
size summed over the process tree, so that pages which workers share with their parent count once. Linux only.
"""

import argparse
import os
import platform
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

ADAPTERKIT = [str(Path(sys.executable).with_name("adapterkit"))]
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
PEER_TESTS = [
    f"tests/pipelines/test_{name}_on_cpu.py"
    for name in ("qwen_image_edit", "i2i_model_base", "image_edit_interface", "diffusion_model_base")
]
FAMILIES = ("StableDiffusion3Pipeline", "QwenImageEditPlusPipeline")
"""A checkpoint of about 2 B parameters, and one of 20 B."""
OWN_CONTRACTS = """
from adapterkit.contracts import contract
for number in range({}):
    contract(f"own-{{number}}", remedy="None is needed.")(lambda subject: None)
"""


class Process:
    """A command whose memory is sampled while it runs."""

    def __init__(self, command, cwd):
        self.command, self.peak = command, 0
        self.started = time.perf_counter()
        self.popen = subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self._ended = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()

    def _sample(self):
        # Reading a large process's pages takes time from it, so look less often as it goes on.
        while not self._ended.wait(min(1.0, 0.01 + (time.perf_counter() - self.started) / 10)):
            with suppress(psutil.Error):
                root = psutil.Process(self.popen.pid)
                tree = [root, *root.children(recursive=True)]
                self.peak = max(self.peak, sum(each.memory_full_info().pss for each in tree))

    def read_until(self, start):
        for line in self.popen.stdout:
            if line.startswith(start):
                return
        raise SystemExit(f"{self.command} ended before it printed {start!r}")

    def finish(self, expected=0):
        output, _ = self.popen.communicate()
        seconds = time.perf_counter() - self.started
        self._ended.set()
        self._sampler.join()
        if self.popen.returncode != expected:
            raise SystemExit(f"{self.command} exited with {self.popen.returncode}:\n{output[-4000:]}")
        return seconds, self.peak


class Benchmarks:
    def __init__(self, root, repeat, peer):
        self.root, self.repeat, self.peer_setup = root, repeat, peer

    def folder(self, packages=0):
        folder = Path(tempfile.mkdtemp(dir=self.root))
        for number in range(packages):
            Process([*ADAPTERKIT, "new", f"My{number}EditPipeline"], folder).finish()
        return folder

    def measure(self, name, input, command, folder, copy=True):
        """Each run gets its own copy of the folder, since some commands write there."""
        runs = []
        for _ in range(self.repeat):
            cwd = shutil.copytree(folder, self.folder(), dirs_exist_ok=True) if copy else folder
            runs.append(Process(command, cwd).finish())
        show(name, input, [seconds for seconds, _ in runs], max(peak for _, peak in runs))

    def checkpoints(self):
        for family in FAMILIES:
            folder = self.folder()
            write = "import sys, pathlib; from adapterkit.reference_models.twins.stored import write_family; "
            write += "write_family(sys.argv[1], pathlib.Path('checkpoint'))"
            Process([sys.executable, "-c", write, family], folder).finish()
            yield family, folder

    def help(self):
        self.measure("--help", "", [*ADAPTERKIT, "--help"], self.folder())

    def new(self):
        for input, packages in (("an empty folder", 0), ("beside 10 packages", 10)):
            self.measure("new", input, [*ADAPTERKIT, "new", "MyEditPipeline"], self.folder(packages))

    def new_from(self):
        for family, folder in self.checkpoints():
            self.measure(
                "new --from", f"configs of {family}", [*ADAPTERKIT, "new", family, "--from", "checkpoint"], folder
            )

    def tiny(self):
        for family, folder in self.checkpoints():
            self.measure("tiny", f"configs of {family}", [*ADAPTERKIT, "tiny", "checkpoint", "--out", "twin"], folder)

    def explain(self):
        folder = self.folder()
        self.measure("explain", "the built-in contracts", [*ADAPTERKIT, "explain"], folder)
        count = 10 * len(subprocess.check_output([*ADAPTERKIT, "explain"], cwd=folder).splitlines())
        (folder / "own.py").write_text(OWN_CONTRACTS.format(count))
        (folder / "pyproject.toml").write_text('[tool.adapterkit]\ncontracts = ["own"]\n')
        self.measure("explain", f"{count} more", [*ADAPTERKIT, "explain"], folder)

    def verify(self):
        one = self.folder(1)
        self.measure("verify --select imports", "1 package", [*ADAPTERKIT, "verify", "--select", "imports"], one)
        self.measure("verify", "1 package", [*ADAPTERKIT, "verify"], one)
        self.measure("verify", "10 packages", [*ADAPTERKIT, "verify"], self.folder(10))

    def watch(self):
        for input, packages in (("1 package", 1), ("10 packages", 10)):
            folder = self.folder(packages)
            adapter = max(folder.glob("*/diffusers_training_adapter.py"))
            sound = adapter.read_text()
            faulty = sound.replace("/ 1000", "/ 999")
            assert faulty != sound, "the adapter no longer scales its timestep as this benchmark expects"
            saves = {
                "a new fault is reported": (faulty, "FAILED"),
                "the same fault is reported again": (f"{faulty}\n", "FAILED"),
                "a sound save is checked in full": (sound, "Watching"),
            }
            times = {name: [] for name in saves}
            process = Process([*ADAPTERKIT, "verify", "--watch"], folder)
            try:
                process.read_until("Watching")
                for name, (source, sign) in list(saves.items()) * self.repeat:
                    saved = time.perf_counter()
                    adapter.write_text(source)
                    process.read_until(sign)
                    times[name].append(time.perf_counter() - saved)
                    if sign != "Watching":
                        process.read_until("Watching")
            finally:
                process.popen.terminate()
            _, peak = process.finish(expected=128 + signal.SIGTERM)
            for name, seconds in times.items():
                show(f"verify --watch: {name}", input, seconds, peak)

    def train(self):
        folder = self.folder(1)
        for input, steps in (("1 step", "1"), ("10 steps", "10")):
            self.measure(
                "train --device cpu", input, [*ADAPTERKIT, "train", "--device", "cpu", "--steps", steps], folder
            )

    def pytest(self):
        unrelated = self.folder()
        (unrelated / "test_unrelated.py").write_text("def test_sum():\n    assert 1 + 1 == 2\n")
        for input, arguments in (("plugin off", ["-p", "no:adapterkit"]), ("plugin on", [])):
            self.measure("pytest, an unrelated test", input, [sys.executable, *PYTEST, *arguments], unrelated)
        for input, packages in (("1 package", 1), ("10 packages", 10)):
            command = [sys.executable, *PYTEST, "--adapterkit", "--ignore", "tests"]
            self.measure("pytest --adapterkit", input, command, self.folder(packages))

    def peer(self):
        if self.peer_setup:
            checkout, python = self.peer_setup
            command = [os.path.abspath(python), "-B", *PYTEST, *PEER_TESTS]
            self.measure("VeRL-Omni's own CPU tests", "the edit family", command, checkout, copy=False)


def show(name, input, seconds, peak):
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
    print(f"| {name} | {input} | {statistics.median(seconds):.2f} | {spread} | {peak / 2**20:.0f} |", flush=True)


def main():
    names = ["help", "new", "new_from", "tiny", "explain", "verify", "peer", "watch", "train", "pytest"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--peer", nargs=2, metavar=("CHECKOUT", "PYTHON"), help="VeRL-Omni, and a Python that has it")
    arguments = parser.parse_args()

    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores, {platform.machine()}, Python {platform.python_version()}, {arguments.repeat} runs each\n")
    print("| Command | Input | Seconds | Range | Peak MiB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        benchmarks = Benchmarks(root, arguments.repeat, arguments.peer)
        for name in arguments.only:
            getattr(benchmarks, name)()


if __name__ == "__main__":
    main()
