"""`adapterkit train`."""

import signal
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from adapterkit.terminal import printable

Device = Enum("Device", {"cpu": "cpu", "cuda": "cuda"})
Precision = Enum("Precision", {"fp32": "fp32", "bf16": "bf16"})
SdeType = Enum("SdeType", {"sde": "sde", "cps": "cps", "dance_sde": "dance_sde"})


def _option(text: str, **limits: Any) -> Any:
    return typer.Option(help=text, show_default=False, **limits)


def train(
    path: Annotated[Path, typer.Argument(help="The package, or a folder that holds just one.")] = Path(),
    model: Annotated[str | None, _option("A checkpoint folder or Hub id. Default: the package's, or a twin.")] = None,
    data: Annotated[Path | None, _option("A parquet file from prepare_data.py. Default: synthetic rows.")] = None,
    reward: Annotated[str | None, _option("colour, jpeg or module:function. Default: for a twin colour.")] = None,
    steps: Annotated[int | None, _option("Train up to this step. Default: 1.", min=1)] = None,
    seed: Annotated[int | None, _option("Default: 0.", min=0, max=2**32)] = None,
    device: Annotated[Device | None, _option("Default: the GPU if there is one.")] = None,
    out: Annotated[Path | None, _option("A new or empty folder. Default: runs/1, runs/2, ...")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out, with its settings.")] = False,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Resume though the data, reward code or weights have changed.")
    ] = False,
    precision: Annotated[Precision | None, _option("Default: fp32 on a CPU, bf16 on a GPU.")] = None,
    prompts: Annotated[int | None, _option("Groups in each step. Default: 2.", min=1, max=2**16)] = None,
    group_size: Annotated[int | None, _option("Samples of each prompt. Default: 8.", min=2, max=2**16)] = None,
    batch_size: Annotated[int | None, _option("Samples in one pass. Default: 4, for a twin 8.", min=1)] = None,
    height: Annotated[int | None, _option("Default: 512, for a twin 96.", min=16, max=8192)] = None,
    width: Annotated[int | None, _option("Default: 512, for a twin 96.", min=16, max=8192)] = None,
    num_frames: Annotated[int | None, _option("Default: the recipe's.", min=1, max=4096)] = None,
    num_inference_steps: Annotated[int | None, _option("Default: 10, for a twin 4.", min=2, max=1000)] = None,
    true_cfg_scale: Annotated[float | None, _option("Default: the recipe's.", min=0)] = None,
    guidance_scale: Annotated[float | None, _option("Default: the recipe's.", min=0)] = None,
    max_sequence_length: Annotated[int | None, _option("Default: the recipe's.", min=1, max=2**16)] = None,
    noise_level: Annotated[float | None, _option("Default: 0.7.", min=0)] = None,
    sde_type: Annotated[SdeType | None, _option("Default: sde.")] = None,
    lora_rank: Annotated[int | None, _option("Default: 32, for a twin 8.", min=1, max=512)] = None,
    lora_alpha: Annotated[int | None, _option("Default: 64, for a twin 16.", min=1, max=2**16)] = None,
    learning_rate: Annotated[float | None, _option("Default: 3e-4, for a twin 1e-2.", min=0)] = None,
    epochs: Annotated[int | None, _option("Updates from each step's samples. Default: 1.", min=1)] = None,
    clip_range: Annotated[float | None, _option("Default: 1e-4.", min=0)] = None,
    kl_weight: Annotated[float | None, _option("Of the KL to the base model. Default: 0.", min=0)] = None,
    fast: Annotated[bool | None, _option("Take the fast path from step 3 on. Default: yes.")] = None,
    compile: Annotated[bool | None, _option("Compile on the fast path. Default: long runs on a GPU.")] = None,
    gradient_checkpointing: Annotated[bool | None, _option("Trade time for memory. Default: no.")] = None,
    save_every: Annotated[int | None, _option("Steps between checkpoints. Default: 20, for a twin 1.", min=1)] = None,
    max_ratio_error: Annotated[float | None, _option("Default: 1e-4 in fp32, 0.05 in bf16.", min=0)] = None,
    timeout: Annotated[
        int | None, _option("Seconds for a step, 0 for no limit. Default: 0, for a twin 120.", min=0, max=10**6)
    ] = None,
) -> None:
    """Run FlowGRPO through a package's own adapters. With no option it is a one-step smoke test."""
    given = {name: _plain(value) for name, value in locals().items() if value is not None}
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    from adapterkit.reference_models.flowgrpo.failures import TrainingFailed
    from adapterkit.reference_models.flowgrpo.launch import launch
    from adapterkit.reference_models.flowgrpo.settings import Settings

    options = {name: value for name, value in given.items() if hasattr(Settings, name)}
    try:
        launch(path, options, given.get("device"), out, resume, timeout, accept_changes)
    except TrainingFailed as failure:
        typer.echo(printable(f"FAILED: {failure}"), err=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt as interrupt:
        typer.echo(printable(f"Interrupted. {interrupt}"), err=True)
        raise typer.Exit(130) from None


def _plain(value: object) -> Any:
    """The value as a run's settings file holds it."""
    if isinstance(value, Path):
        return str(value.absolute())
    return value.value if isinstance(value, Enum) else value
