"""The settings that VeRL-Omni hands to a training adapter."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import FrozenInstanceError, dataclass, field, fields
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from huggingface_hub import snapshot_download

from adapterkit.hosts.verl_omni.embedded.model_base import DiffusionModelBase, import_external_libs
from adapterkit.hosts.verl_omni.embedded.tokenization import load_processor, load_tokenizer

_REQUIRED = "???"  # OmegaConf's mark for a value that must be given
_FLASH_ATTENTION = "_flash_3_varlen_hub"
_ATTENTION_BACKENDS = (_FLASH_ATTENTION, "_native_npu", "native")


@dataclass
class BaseConfig(Mapping[str, Any]):
    """A dataclass that also reads as a mapping. A field is set once, unless `_mutable_fields` names it."""

    _mutable_fields: ClassVar[set[str]] = set()
    _target_: str = ""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and name not in self._mutable_fields:
            raise FrozenInstanceError(f"{type(self).__name__}.{name} is frozen.")
        super().__setattr__(name, value)

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key, default)

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return (each.name for each in fields(self))

    def __len__(self) -> int:
        return len(fields(self))


@dataclass
class DiffusionRolloutAlgoConfig(BaseConfig):
    noise_level: float = 1.0
    sde_type: str = "sde"
    sde_window_size: int | None = None
    sde_window_range: list[int] | None = None
    sde_contiguous: bool = True
    sample_strategy: str = "random"
    iters_per_group: int = 1
    sde_window_seed: int = 0

    def __post_init__(self) -> None:
        if self.sample_strategy not in ("random", "progressive"):
            raise ValueError(f"sample_strategy is 'random' or 'progressive', not {self.sample_strategy!r}.")
        if self.sample_strategy == "progressive" and self.iters_per_group < 1:
            raise ValueError(f"iters_per_group is at least 1, not {self.iters_per_group}.")


@dataclass
class DiffusionPipelineConfig(BaseConfig):
    height: int = 512
    width: int = 512
    num_inference_steps: int = 10
    output_type: str = "image"
    true_cfg_scale: float = 1.0
    max_sequence_length: int = 512
    guidance_scale: float | None = None
    num_frames: int = 1
    frame_rate: float = 24.0
    aspect_ratio: str | None = None
    video_flow_shift: float = 12.0


@dataclass
class DiffusionModelConfig(BaseConfig):
    """Building one imports `external_lib`, reads the checkpoint's configs and loads its tokenizers."""

    _mutable_fields: ClassVar[set[str]] = {
        "algorithm",
        "architecture",
        "extra_tokenizer_map",
        "local_path",
        "local_tokenizer_path",
        "model_type",
        "mtp",
        "processor",
        "tokenizer",
        "tokenizer_path",
        "transformer_config",
    }

    path: str = _REQUIRED
    architecture: str | None = None
    transformer_config: dict[str, Any] | None = None
    algorithm: str = _REQUIRED
    local_path: str | None = None
    tokenizer_path: str | None = None
    local_tokenizer_path: str | None = None
    model_type: str = "diffusion_model"
    load_tokenizer: bool = True
    tokenizer: Any = None
    processor: Any = None
    extra_tokenizers: dict[str, Any] | None = None
    extra_tokenizer_map: Any = None
    use_shm: bool = False
    trust_remote_code: bool = False
    custom_chat_template: str | None = None
    external_lib: str | None = None
    enable_gradient_checkpointing: bool = True
    attn_backend: str = _FLASH_ATTENTION
    lora_rank: int = 0
    lora_alpha: int = 64
    lora_init_weights: str = "gaussian"
    target_modules: Any = "all-linear"
    target_parameters: list[str] | None = None
    exclude_modules: str | None = None
    lora: dict[str, Any] = field(default_factory=dict)
    lora_adapter_path: str | None = None
    policy_state_adapters: tuple[str, ...] = ("default",)
    lora_dtype: str | None = None
    mtp: Any = None  # multi-token prediction: for language models only
    pipeline: DiffusionPipelineConfig = field(default_factory=DiffusionPipelineConfig)
    algo: DiffusionRolloutAlgoConfig | None = field(default_factory=DiffusionRolloutAlgoConfig)
    fsdp_layer_prefixes: list[str] = field(default_factory=lambda: ["transformer_blocks."])
    config_path: str | None = None
    transformer_subfolder: str = "transformer"

    def __post_init__(self) -> None:
        import_external_libs(self.external_lib)
        if self.attn_backend not in _ATTENTION_BACKENDS:
            raise ValueError(f"attn_backend is one of {_ATTENTION_BACKENDS}, not {self.attn_backend!r}.")
        if self.attn_backend == _FLASH_ATTENTION:
            import_module("kernels")

        root = self.local_path = self.path if os.path.isdir(self.path) else snapshot_download(self.path)
        if self.tokenizer_path is None:
            self.tokenizer_path = os.path.join(root, "tokenizer") if Path(root, "tokenizer").exists() else root
        if self.architecture is None:
            self.architecture = json.loads(Path(root, "model_index.json").read_bytes())["_class_name"]
        transformer_config = Path(root, "transformer", "config.json")
        if self.transformer_config is None and transformer_config.is_file():
            self.transformer_config = json.loads(transformer_config.read_bytes())
        if self.load_tokenizer:
            self._load_tokenizers(root, self.tokenizer_path)

        targets = self.target_modules if isinstance(self.target_modules, list) else [self.target_modules]
        if self.target_modules is not None and not all(isinstance(target, str) for target in targets):
            raise TypeError(f"target_modules is a string or a list of strings, not {self.target_modules!r}.")
        if self.lora_rank > 0 and (adapter := DiffusionModelBase.peek_class(self.architecture, self.algorithm)):
            adapter.validate_lora_config(self)

    def _load_tokenizers(self, root: str, tokenizer_path: str) -> None:
        self.local_tokenizer_path = tokenizer_path
        self.tokenizer = load_tokenizer(tokenizer_path, self.trust_remote_code)
        processor_path = os.path.join(root, "processor")
        has_processor = os.path.exists(processor_path)
        self.processor = load_processor(processor_path, self.trust_remote_code) if has_processor else None
        self.extra_tokenizer_map = {}
        for name, entry in (self.extra_tokenizers or {}).items():
            if not (isinstance(entry, Mapping) and entry.get("path")):
                raise ValueError(f"extra_tokenizers[{name!r}] has no 'path'.")
            limit = entry.get("max_length")
            self.extra_tokenizer_map[name] = {
                "tokenizer": load_tokenizer(os.path.join(root, entry["path"]), self.trust_remote_code),
                "max_length": None if limit is None else int(limit),
            }

    def get_processor(self) -> Any:
        return self.tokenizer if self.processor is None else self.processor
