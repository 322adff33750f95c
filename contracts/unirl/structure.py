"""One set of weights, in a bare bundle, reached alike by the train backend and the rollout engine."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch

from adapterkit.contracts.definition import Violation, contract
from adapterkit.contracts.unirl import UNIRL
from adapterkit.contracts.unirl.probes import probe_of

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject

DIFFUSION_STAGE = ("diffuse", "replay", "predict_noise_at_step", "trainable_module", "strategy")
AR_STAGE = ("autoregress", "replay", "trainable_module")
LIFECYCLE_METHOD = re.compile(r"(^|_)(lora|adapters?|fsdp|autocast|sync|optimizer)(_|$)")


@contract(
    "pure-bundle",
    remedy="Only load modules in the bundle. Ask for LoRA, FSDP and precision under the recipe's `backend`.",
    after=("loads",),
    hosts=UNIRL,
)
def pure_bundle(subject: Subject) -> None:
    """The bundle only holds what it loaded: it adds no LoRA, sharding, autocast or weight sync.

    The train backend does these in place, and would do them a second time or miss what the bundle did.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    runtime = probe_of(subject).runtime
    bundle_class = type(runtime.bundle)
    # A second load imports nothing, so that any autocast made during it is the bundle's.
    with patch.object(torch.autocast, "__init__", autospec=True, side_effect=torch.autocast.__init__) as autocast:
        module = runtime.with_settings(use_lora=True).module
    if autocast.called:
        raise Violation("the bundle sets up autocast", where=bundle_class.from_config)
    for name, layer in module.named_modules():
        if isinstance(layer, BaseTunerLayer | FSDPModule | FullyShardedDataParallel):
            done = "injects an adapter" if isinstance(layer, BaseTunerLayer) else "shards the model"
            raise Violation(f"the bundle {done}", name, bundle_class.from_config)
    for name, method in vars(bundle_class).items():
        if callable(method) and LIFECYCLE_METHOD.search(name):
            raise Violation(f"the bundle has the training method `{name}`", where=method)


@contract(
    "stage-protocol",
    remedy="Implement the missing member on the stage. `trainable_module` belongs there, even if the bundle has one.",
    after=("loads",),
    hosts=UNIRL,
)
def stage_protocol(subject: Subject) -> None:
    """The stage has every member that UniRL's engines and algorithms use.

    A diffusion stage that lacks one is not recognised as such, and the engine silently pins no sigmas for it.
    """
    runtime = probe_of(subject).runtime
    for name in AR_STAGE if runtime.classes.autoregressive else DIFFUSION_STAGE:
        member = getattr(runtime.stage, name, None)
        # Subclassing a protocol supplies its empty methods.
        if member is None or getattr(member, "__module__", "").startswith("unirl.models.types."):
            raise Violation(f"the stage has no `{name}`", where=type(runtime.stage))


@contract(
    "shared-module",
    remedy="Keep the bundle that the pipeline is given, and read `bundle.transformer` from it at each use.",
    after=("stage-protocol", "pure-bundle"),
    hosts=UNIRL,
)
def shared_module(subject: Subject) -> None:
    """The pipeline keeps the injected bundle, and the stage's module is the very one that the backend wraps.

    A copy never sees the LoRA or an optimizer step. The ratio then stays at 1, and nothing is learned.
    """
    runtime = probe_of(subject).runtime
    if getattr(runtime.pipeline, "bundle", None) is not runtime.bundle:
        raise Violation("`pipeline.bundle` is not the bundle that was injected", where=runtime.classes.pipeline)
    if runtime.stage.trainable_module() is not runtime.module:
        raise Violation("`trainable_module()` is not the bundle's module", where=runtime.stage.trainable_module)
    if runtime.stage_module is not runtime.module:
        raise Violation("the stage holds a copy of the bundle's module", where=type(runtime.stage))


@contract(
    "frozen-parts",
    remedy="Call `.eval().requires_grad_(False)` on each encoder and VAE in `from_config`.",
    after=("loads",),
    hosts=UNIRL,
)
def frozen_parts(subject: Subject) -> None:
    """Nothing in the bundle but the trainable module asks for gradients.

    Other modules are neither sharded nor optimized, so their gradients only fill memory.
    """
    runtime = probe_of(subject).runtime
    trainable = set(runtime.module.parameters())
    for name, module in _modules(runtime.bundle):
        if any(weight.requires_grad and weight not in trainable for weight in module.parameters()):
            raise Violation(f"the bundle's `{name}` is not frozen", where=runtime.classes.bundle.from_config)


def _modules(bundle: Any) -> Iterator[tuple[str, torch.nn.Module]]:
    for name, value in vars(bundle).items():
        held = {name: value} if isinstance(value, torch.nn.Module) else getattr(value, "components", {})
        yield from ((name, each) for name, each in held.items() if isinstance(each, torch.nn.Module))
