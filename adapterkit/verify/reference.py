"""The contracts' definitions, for the terminal and for docs/contracts.md."""

import textwrap
from collections.abc import Sequence

from adapterkit.contracts import Contract

_WIDTH = 100
_PREFACE = """\
# Contracts

<!-- Generated from the definitions: adapterkit explain --markdown > docs/contracts.md -->

`adapterkit verify` checks these rules, in this order. `adapterkit explain ID` prints one of them.
A failure is folded under a failed contract that it comes *after*. [Verifying in CI](ci.md) shows how to select
contracts, accept known failures and add your own."""


def listing(contracts: Sequence[Contract]) -> str:
    width = max((len(contract.id) for contract in contracts), default=0)
    return "\n".join(f"{contract.id:{width}}  {contract.summary}" for contract in contracts)


def explanation(contract: Contract) -> str:
    facts = (
        textwrap.fill(text, _WIDTH, initial_indent=f"{label:16}", subsequent_indent=" " * 16, break_on_hyphens=False)
        for label, text in _facts(contract, "{}").items()
    )
    return "\n".join([f"{contract.id}: {contract.summary}", "", *facts])


def markdown(contracts: Sequence[Contract]) -> str:
    rows = [
        f"| [{contract.id}](#{contract.id}) | {_in_cell(contract.summary)} | {', '.join(contract.hosts)} |"
        for contract in contracts
    ]
    sections = [_PREFACE, "\n".join(["| Contract | Rule | Hosts |", "|---|---|---|", *rows])]
    for contract in contracts:
        facts = (f"- **{label}:** {text}" for label, text in _facts(contract, "[{0}](#{0})").items())
        sections += [f"## {contract.id}", contract.summary, "\n".join(facts)]
    return "\n\n".join(sections)


def _facts(contract: Contract, link: str) -> dict[str, str]:
    facts = {
        "Why it matters": contract.why,
        "Fix": contract.remedy,
        "Hosts": ", ".join(contract.hosts),
        "After": ", ".join(map(link.format, contract.after)),
        "Runs": "" if contract.default else f"only with `--select {contract.id}`",
    }
    return {label: text for label, text in facts.items() if text}


def _in_cell(text: str) -> str:
    return text.replace("|", r"\|")
