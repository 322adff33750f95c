"""The one contract that spans packages.

A worker sees the other packages of its checkout. It also reports its package's keys, for the parent to compare.
"""

from __future__ import annotations

from collections.abc import Set
from typing import TYPE_CHECKING

from adapterkit.contracts import NotApplicable, Violation, contract
from adapterkit.project.package import Package

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject

ID = "unique-key"
Key = tuple[str, str]

SHIPPED = {
    f"verl_omni.pipelines.{name}"
    for name in (
        "bagel_flow_grpo",
        "ltx2_flow_grpo",
        "minimax_h3_diffusion_nft",
        "qwen_image_diffusion_nft",
        "qwen_image_dpo",
        "qwen_image_dual_grpo",
        "qwen_image_edit_flow_grpo",
        "qwen_image_flow_grpo",
        "qwen_image_mix_grpo",
        "sd3_dpo",
        "sd3_flow_grpo",
        "wan22_dance_grpo",
    )
}
"""VeRL-Omni's packages at its commit a1139baf. They had their keys first, whatever the order of the imports."""


@contract(
    ID,
    hosts=("verl-omni",),
    remedy="Register each package under an architecture or algorithm of its own, or remove the copy.",
)
def has_keys(subject: Subject) -> None:
    """No other package of the checkout or of the run registers the same architecture and algorithm.

    The registries keep whichever class was imported last, so training may use another package than the one you meant.
    """
    from adapterkit.hosts.verl_omni.adapters import import_package

    if not subject.keys:
        raise NotApplicable("the package registers no adapter")
    package = subject.setup.package
    if not package.module.startswith("verl_omni."):
        return  # Only a recipe that names it in `external_lib` loads it, and so asks for its adapters.
    for clash in import_package(package).clashes:
        if not came_first(package.module, clash.rival):
            effect = "displaces this package's adapter" if clash.rival_wins else "this package displaces its adapter"
            raise Violation(f"{clash.rival} also registers {clash.key}, and {effect}", where=clash.adapter)
        if clash.rival_wins:
            raise NotApplicable(f"{clash.rival} has taken its key {clash.key}, so training would not use this package")


def shared_key(one: Package, keys: Set[Key], other: Package, other_keys: Set[Key]) -> Key | None:
    """A key that both register. Packages of two checkouts never meet."""
    apart = one.checkout and other.checkout and one.checkout != other.checkout
    return None if apart else min(keys & other_keys, default=None)


def came_first(module: str, rival: str) -> bool:
    return module in SHIPPED and rival not in SHIPPED
