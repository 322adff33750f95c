"""The nodes that `pytest --adapterkit` collects."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from adapterkit.errors import CannotRun
from adapterkit.project.discovery import holds_package
from adapterkit.verify import testing
from adapterkit.verify.options import Options
from adapterkit.verify.plan import shorten
from adapterkit.verify.testing import Check


class ContractItem(pytest.Item):
    def runtest(self) -> None:
        testing.run(self)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.path.name}: {self.name}"


class PackageCollector(pytest.Collector):
    def __init__(self, *, checks: list[Check], **node: Any) -> None:
        super().__init__(**node)
        self.checks = checks

    def collect(self) -> Iterator[pytest.Item]:
        for check in self.checks:
            item = ContractItem.from_parent(self, name=check.id)
            item.add_marker(testing.mark(check))
            yield item


def collectors(session: pytest.Session) -> list[PackageCollector]:
    """One for each package at or under the paths that pytest was given."""
    config = session.config
    given = config.args if config.args_source is pytest.Config.ArgsSource.ARGS else ["."]
    paths = [Path(argument.partition("::")[0]) for argument in given]
    try:
        options = Options(model=config.option.adapterkit_model, seed=config.option.adapterkit_seed or 0)
        checks = testing.collect(list(filter(holds_package, paths)) or paths, options)
    except CannotRun as error:
        raise pytest.UsageError(str(error)) from error
    found = []
    for path in dict.fromkeys(check.package for check in checks):
        name = shorten(path)
        own = [check for check in checks if check.package == path]
        found.append(PackageCollector.from_parent(session, name=name, path=path, nodeid=name, checks=own))
    return found
