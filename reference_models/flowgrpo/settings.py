"""What a run is asked to do. Importing this loads no heavy library."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from adapterkit.errors import CannotRun
from adapterkit.hosts.policy import Model
from adapterkit.records import Sampling, SdeType

FP32_RATIO_ERROR = 1e-4


@dataclass(frozen=True)
class Settings:
    """The defaults suit a real checkpoint; `TINY` holds those that differ for a twin."""

    package: str = ""
    model: str | None = None
    data: str | None = None
    reward: str = "colour"
    seed: int = 0
    precision: Literal["fp32", "bf16"] = "fp32"

    steps: int = 1
    prompts: int = 2
    """Groups in each step, over all ranks."""
    group_size: int = 8
    batch_size: int = 4
    """Samples in one pass through the transformer. Gradients accumulate over a step's batches."""

    height: int = 512
    width: int = 512
    num_frames: int = 1
    num_inference_steps: int = 10
    true_cfg_scale: float = 1.0
    guidance_scale: float | None = None
    max_sequence_length: int = 512
    noise_level: float = 0.7
    sde_type: SdeType = "sde"

    lora_rank: int = 32
    lora_alpha: int = 64
    learning_rate: float = 3e-4
    epochs: int = 1
    """Updates made from each step's samples. Clipping acts from the second on."""
    clip_range: float = 1e-4
    kl_weight: float = 0.0

    fast: bool = True
    compile: bool = False
    gradient_checkpointing: bool = False
    save_every: int = 20
    max_ratio_error: float = FP32_RATIO_ERROR

    @property
    def sampling(self) -> Sampling:
        return Sampling(**_fields_of(Sampling, self))


TINY = {
    "batch_size": 8,
    "height": 96,
    "width": 96,
    "num_inference_steps": 4,
    "lora_rank": 8,
    "lora_alpha": 16,
    "learning_rate": 1e-2,
    "save_every": 1,
}
BF16_RATIO_ERROR = 5e-2
"""Only a last guard: an error above `FP32_RATIO_ERROR` must also pass `check_parity` as rounding."""
STEPS_THAT_REPAY_COMPILING = 50
MOST_SAMPLES = 2**16
MOST_PIXELS = 2**34
"""A step holds all of its samples at once."""
MAY_CHANGE_ON_RESUME = {"steps", "batch_size", "compile", "gradient_checkpointing", "save_every", "max_ratio_error"}


def choose_settings(options: Mapping[str, Any], model: Model, device: str, ranks: int) -> Settings:
    """The user's `options`, and for the rest the defaults that suit this model and machine."""
    defaults = {**_fields_of(Settings, model.recipe), **(TINY if model.tiny else {})}
    defaults["prompts"] = max(Settings.prompts, ranks)
    if options["precision"] == "bf16":
        defaults["max_ratio_error"] = BF16_RATIO_ERROR
    if device == "cuda" and not model.tiny:
        defaults["compile"] = options.get("steps", 1) >= STEPS_THAT_REPAY_COMPILING
    return Settings(**{**defaults, **options})


def check_options(options: Mapping[str, Any], ranks: int) -> None:
    """Refuse what not even a twin could run with, before any model is loaded."""
    least: dict[str, Any] = {**TINY, "prompts": max(Settings.prompts, ranks)}
    settings = Settings(**{**least, **options})
    if settings.prompts % ranks:
        raise CannotRun(f"--prompts {settings.prompts} cannot be split evenly over {ranks} ranks")
    samples = settings.prompts * settings.group_size
    if samples > MOST_SAMPLES:
        raise CannotRun(f"--prompts times --group-size is {samples:,}, and the limit is {MOST_SAMPLES:,}")
    pixels = samples // ranks * settings.num_frames * settings.height * settings.width
    if pixels > MOST_PIXELS:
        raise CannotRun(
            f"a step's samples would hold {pixels:,} pixels, and the limit is {MOST_PIXELS:,}: "
            "lower --height, --width, --num-frames, --prompts or --group-size"
        )
    for name, value in dataclasses.asdict(settings).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise CannotRun(f"--{name.replace('_', '-')} must be a finite number, not {value}")
    if settings.noise_level <= 0:
        raise CannotRun("--noise-level must be above 0: a step without noise has no log-probability")


def resumed_options(saved: Settings, options: Mapping[str, Any]) -> dict[str, Any]:
    """A resumed run keeps its settings, and refuses an option that would make it another run."""
    kept = dataclasses.asdict(saved)
    for name, value in options.items():
        if name not in MAY_CHANGE_ON_RESUME and value != kept[name]:
            raise CannotRun(f"the run began with {name} {kept[name]}, and cannot be resumed with {value}")
    del kept["compile"]  # Whether it pays depends on the steps and the machine, which may both be new.
    return {**kept, **options}


def _fields_of(kind: Any, source: object) -> dict[str, Any]:
    return {each.name: getattr(source, each.name) for each in dataclasses.fields(kind) if hasattr(source, each.name)}
