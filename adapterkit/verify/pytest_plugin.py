"""`pytest --adapterkit`: one test for each package and contract.

Every pytest run loads this file, so it imports nothing more until it is asked for.
"""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("adapterkit")
    group.addoption("--adapterkit", action="store_true", help="check the adapter packages under the given paths")
    group.addoption("--adapterkit-model", metavar="CHECKPOINT", help="as `adapterkit verify --model`")
    group.addoption("--adapterkit-seed", type=int, metavar="N", help="as `adapterkit verify --seed`")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "adapterkit: an adapterkit contract, checked on one package")
    option = config.option
    if not option.adapterkit and (option.adapterkit_model, option.adapterkit_seed) != (None, None):
        raise pytest.UsageError("--adapterkit-model and --adapterkit-seed would go unused without --adapterkit")


@pytest.hookimpl(tryfirst=True)  # before -k and -m choose among the items
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> None:
    if session.config.option.adapterkit:
        from adapterkit.verify.pytest_items import collectors

        for collector in collectors(session):
            items.extend(session.genitems(collector))
