import json
import subprocess
import sys

import pytest
import torch


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
# Flux has two kinds of block, which cuDNN's attention can confuse.
@pytest.mark.parametrize("new", ["MyEditPipeline", "MyImagePipeline", "MyPipeline --like FluxPipeline"])
def test_steps_in_bf16_on_the_gpu(new, tmp_path):
    # A new process: neither CUDA nor vLLM's choice of platform survives a fork from the CPU tests.
    for command in (["new", *new.split()], ["train", "--device", "cuda", "--steps", "3", "--out", "run"]):
        subprocess.run([sys.executable, "-m", "adapterkit", *command], cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "run/settings.json").read_text())["settings"]["precision"] == "bf16"
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert all(line["grad_norm"] > 0 and line["peak_gpu_gib"] > 0 and line["ratio_max_error"] < 1e-2 for line in lines)
