"""How a run of `verify` is set up."""

from dataclasses import dataclass
from pathlib import Path

from adapterkit.errors import CannotRun


@dataclass(frozen=True)
class Options:
    """Each field is the command-line option of that name."""

    model: str | None = None
    data: Path | None = None
    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    seed: int = 0
    examples: int | None = None
    case: str | None = None
    device: str = "cpu"
    timeout: float | None = None
    require_real_host: bool = False
    full_trace: bool = False

    def __post_init__(self) -> None:
        if self.device not in ("cpu", "cuda"):
            raise CannotRun(f"--device must be cpu or cuda, not {self.device!r}")
        if self.timeout is not None and not self.timeout > 0:
            raise CannotRun(f"--timeout must be above 0, not {self.timeout:g}")

    @property
    def time_limit(self) -> float:
        """Seconds for one contract. The default grows with the number of cases that are asked for."""
        return self.timeout or 60 + 2 * (self.examples or 0)

    def arguments(self) -> list[str]:
        """The command-line arguments that ask for these options. The seed is always spelt out."""
        defaults, arguments = vars(Options()), []
        for name, value in vars(self).items():
            if value != defaults[name] or name == "seed":
                arguments.append(f"--{name.replace('_', '-')}")
                if value is not True:
                    arguments.append(",".join(value) if isinstance(value, tuple) else str(value))
        return arguments
