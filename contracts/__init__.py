"""The contracts, one module for each topic. Importing this registers them all, and loads no engine."""

from importlib import import_module

from adapterkit.contracts.definition import CONTRACTS, Contract, NotApplicable, Violation, contract

# From cause to effect, which is the order in which they run.
TOPICS = (
    "package wire tokens trajectory rollout inputs condition replay batch parallel settings scale real_sizes "
    "seeds modes switches precision experts neighbours learning data"
)
UNIRL_TOPICS = (
    "structure sigmas generation conditions constants prompts replaying language conversations weights recipes matrix"
)
for topic in (*TOPICS.split(), *(f"unirl.{name}" for name in UNIRL_TOPICS.split())):
    import_module(f"{__name__}.{topic}")

__all__ = ["CONTRACTS", "Contract", "NotApplicable", "Violation", "contract"]
