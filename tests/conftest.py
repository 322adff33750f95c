import importlib
import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from adapterkit.hosts.vllm import plugin

pytest_plugins = ["pytester"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# A thread pool that has run does not survive a fork.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the many-seed and many-version sweeps")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture
def other_file_system(tmp_path):
    """An empty folder into which nothing under `tmp_path` can be renamed."""
    memory = Path("/dev/shm")
    if not os.access(memory, os.W_OK) or memory.stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second file system")
    with tempfile.TemporaryDirectory(dir=memory) as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def engine():
    """Import vLLM-Omni on the CPU in the test process, so that the children of `run_cli` and `in_fork` need not."""
    plugin.activate("cpu")
    for module in (
        "peft",
        "tensordict",
        "diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus",
        "vllm_omni.diffusion.lora.manager",
        "vllm_omni.diffusion.model_loader.diffusers_loader",
        "vllm_omni.diffusion.models.qwen_image.pipeline_qwen_image_edit_plus",
    ):
        importlib.import_module(module)
