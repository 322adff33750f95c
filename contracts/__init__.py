"""The contracts, one module for each topic. Importing this registers them all, and loads no engine."""

from adapterkit.contracts.definition import CONTRACTS, Contract, NotApplicable, Violation, contract

__all__ = ["CONTRACTS", "Contract", "NotApplicable", "Violation", "contract"]
