"""What the train backend does to the weights, in place, is what both sides compute with."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from unittest.mock import patch

import torch
import torch.distributed as dist

from adapterkit.calls import compare
from adapterkit.contracts.definition import NotApplicable, Violation, contract
from adapterkit.contracts.properties import require_same
from adapterkit.contracts.trial import TOLERANCE
from adapterkit.contracts.unirl import UNIRL
from adapterkit.contracts.unirl.probes import batch_difference, probe_of

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject
    from adapterkit.hosts.unirl.runtime import Runtime

LEARNING_RATE = 0.02
"""One step of Adam at this rate moves any model's log-probabilities far past the tolerance."""


@contract(
    "weight-updates",
    remedy="Call `bundle.transformer` in replay, with gradients on, and cache nothing that it returns.",
    after=("shared-module", "gradients", "replay-parity", "ar-replay-parity"),
    hosts=UNIRL,
)
def weight_updates(subject: Subject) -> None:
    """Replay's gradient reaches a LoRA injected in place, and both sides see the optimizer's step.

    UniRL sends no weights anywhere: sharing them is the only way in which an update reaches the rollout.
    """
    probe = probe_of(subject)
    probe = probe.on(probe.runtime.with_settings())
    runtime, where = probe.runtime, probe.runtime.stage.replay
    runtime.add_lora(rank=4, alpha=8, targets="all-linear")
    part = probe.part()
    before = probe.replay(part)
    if not before.requires_grad:
        raise Violation("replay's log-probabilities carry no gradient", where=where)
    before.sum().backward()
    torch.optim.Adam([each for each in runtime.module.parameters() if each.requires_grad], LEARNING_RATE).step()
    if compare("log_prob", before, probe.replay(part), TOLERANCE) is None:
        raise Violation("an optimizer step makes no difference to replay", where=where)
    require_same(probe.replay_gap(probe.part()), "after an optimizer step, replay is not the rollout", where)


@contract(
    "meta-init",
    remedy="Build with `build_meta_init_transformer`, keep its state as `bundle._meta_init_state`, and register every "
    "write to a tensor with `defer_after_materialize`.",
    after=("replay-parity", "ar-replay-parity"),
    hosts=UNIRL,
)
def meta_init(subject: Subject) -> None:
    """Built on the meta device, loaded, and with its deferred operations run, the model equals the eager one.

    A write to a meta tensor does nothing, and whatever the checkpoint does not hold is left as raw memory.
    """
    _require_eager_equal(subject, checkpointed=False)


@contract(
    "canonical-names",
    remedy="In deferred operations and `materialize`, pass each parameter's name through `canonical_param_name`.",
    after=("meta-init",),
    hosts=UNIRL,
)
def canonical_names(subject: Subject) -> None:
    """The meta build also equals the eager one under activation checkpointing.

    The wrapper adds a segment to the names of a block's parameters, but not to the checkpoint's keys.
    """
    _require_eager_equal(subject, checkpointed=True)


def _require_eager_equal(subject: Subject, checkpointed: bool) -> None:
    probe = probe_of(subject)
    eager, meta = probe.runtime, probe.runtime.with_settings(meta_init_transformer=True)
    where = eager.classes.bundle.from_config
    if hasattr(eager.classes.bundle, "from_meta_config"):
        meta.bundle = meta.on_worker(eager.classes.bundle.from_meta_config(meta.config))
    elif not hasattr(eager.config, "meta_init_transformer"):
        raise NotApplicable("the bundle has no meta-device path")
    _materialise(meta, checkpointed)
    difference = batch_difference("transformer", _tensors(eager.module), _tensors(meta.module), 0)
    require_same(difference, "the meta build does not end with the eager build's tensors", where)
    require_same(probe.on(meta).replay_gap(probe.part()), "the meta build scores differently from the eager one", where)


def _materialise(runtime: Runtime, checkpointed: bool) -> None:
    """The train backend's steps, in its order, less the sharding."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
    from unirl.models.types.post_materialize import apply_deferred_ops
    from unirl.train.backend.sharded_load import load_trainable_weights

    module, device = runtime.stage.trainable_module(), torch.device(runtime.setup.device)
    if checkpointed:
        blocks = {block for each in module.modules() if isinstance(each, torch.nn.ModuleList) for block in each}
        nested = {inner for block in blocks for child in block.children() for inner in child.modules()}
        apply_activation_checkpointing(module, check_fn=(blocks - nested).__contains__)
    with _group_of_one(), _raw_memory_as_nan():
        load_trainable_weights(module, runtime.bundle, device=device, eager_ok=True)
    apply_deferred_ops(module)
    module.eval()


def _tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    from unirl.models.types.post_materialize import canonical_param_name

    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {canonical_param_name(name): tensor for name, tensor in named}


@contextmanager
def _group_of_one() -> Iterator[None]:
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def _raw_memory_as_nan() -> Iterator[None]:
    """New memory often holds zeros, which would pass for a zeroing that never ran."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
