"""From the command line's options to a finished run."""

import errno
import signal
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from adapterkit import hosts
from adapterkit.errors import CannotRun
from adapterkit.hosts.policy import Policy, Setup, Unsupported
from adapterkit.project import frames
from adapterkit.project.dataset import read_rows
from adapterkit.project.discovery import find_packages
from adapterkit.project.importing import make_importable
from adapterkit.project.package import Package
from adapterkit.reference_models.flowgrpo.failures import Hung, TrainingFailed, describe, time_limit
from adapterkit.reference_models.flowgrpo.folder import RunFolder
from adapterkit.reference_models.flowgrpo.prompts import synthetic_rows
from adapterkit.reference_models.flowgrpo.ranks import Ranks, launched_ranks
from adapterkit.reference_models.flowgrpo.rewards import load_reward
from adapterkit.reference_models.flowgrpo.settings import Settings, choose_settings, resumed_options
from adapterkit.terminal import printable

TINY_TIMEOUT = 120


def launch(
    path: Path, options: Mapping[str, Any], device: str | None, out: Path | None, resume: bool, timeout: int | None
) -> None:
    """Train the one package under `path`. `options` holds the fields of `Settings` that the user set."""
    ranks = launched_ranks()
    folder = RunFolder(out, resume, writes=ranks.leads)
    saved = folder.saved_settings()
    package = _one_package(path, options.get("model") or (saved.model if saved else None))
    options = {**options, "package": package.name, "model": package.model}
    if saved:
        options = resumed_options(saved, options)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    options.setdefault("precision", "bf16" if device == "cuda" else "fp32")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _explained(package, folder), tempfile.TemporaryDirectory(prefix="adapterkit-") as workdir:
        hosts.preload([package], device)
        with ranks.joined(device):
            setup = Setup(package, Path(workdir), device, options["precision"], shrink=False, place_module=False)
            _train(setup, options, folder, ranks, timeout)


def _train(setup: Setup, options: Mapping[str, Any], folder: RunFolder, ranks: Ranks, timeout: int | None) -> None:
    # These import PEFT, which takes seconds that bad input should not wait for.
    from adapterkit.reference_models.flowgrpo.loop import Trainer
    from adapterkit.reference_models.flowgrpo.placement import prepare_lora

    make_importable(setup.package)
    reward = load_reward(options.get("reward", Settings.reward))
    policy = hosts.open_policy(setup)
    settings = choose_settings(options, policy.model, setup.device, ranks.count)
    recipe, size = policy.model.recipe, (settings.width, settings.height)
    rows = read_rows(Path(settings.data), recipe) if settings.data else synthetic_rows(recipe, size)
    if timeout is None:
        timeout = TINY_TIMEOUT if policy.model.tiny and not settings.compile else 0
    if policy.model.tiny:
        torch.set_num_threads(1)  # On tensors this small, more threads only wait for each other.
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not ranks.leads)

    def say(text: str) -> None:
        console.print(printable(text))

    say(_header(policy, settings, ranks))

    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[summary]}"))
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with time_limit(timeout) as restart_clock, progress:
        bar = progress.add_task("training", total=settings.steps, summary="")
        _load_weights(policy)
        lora = prepare_lora(policy, settings, ranks)
        for metrics in Trainer(policy, lora, settings, rows, reward, folder, ranks, say).run():
            restart_clock()
            progress.update(bar, completed=metrics["step"], summary=f"reward {metrics['reward_mean']:.4g}")
            if not console.is_terminal or metrics["step"] == settings.steps:
                say(_summary(metrics))
    say(f"Every check held. The metrics, samples and LoRA are in {folder.path}")


def _load_weights(policy: Policy) -> None:
    """An error that passes through none of the user's code is the checkpoint's, not the package's."""
    package = policy.setup.package
    try:
        _ = policy.rollout_module, policy.module
    except (CannotRun, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if frames.culprit(frames.of_exception(error), package):
            raise
        raise CannotRun(f"{policy.model.description} does not load: {describe(error, package)}") from error


def _one_package(path: Path, model: str | None) -> Package:
    packages = find_packages([path], model)
    if len(packages) > 1:
        listed = ", ".join(str(package.path) for package in packages)
        raise CannotRun(f"train takes one package, and there are {len(packages)}. Name one of: {listed}")
    return packages[0]


def _header(policy: Policy, settings: Settings, ranks: Ranks) -> str:
    setup = policy.setup
    machine = f"{setup.device}, {setup.precision}" + (f", {ranks.count} ranks" if ranks.count > 1 else "")
    return f"{setup.package.name} | host {policy.host} | {policy.model.description} | {machine} | seed {settings.seed}"


def _summary(metrics: Mapping[str, float]) -> str:
    return (
        "step {step}: reward {reward_mean:.4g}, gradient norm {grad_norm:.2g}, ratio error {ratio_max_error:.1g}, "
        "{seconds:.2f} s"
    ).format_map(metrics)


@contextmanager
def _explained(package: Package, folder: RunFolder) -> Iterator[None]:
    """Turn whatever ends the run into one message."""
    try:
        yield
    except (CannotRun, TrainingFailed):
        raise
    except KeyboardInterrupt:
        raise KeyboardInterrupt(folder.how_to_resume()) from None
    except Unsupported as error:
        raise CannotRun(str(error)) from error
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise CannotRun(
            f"out of memory: lower --batch-size or pass --gradient-checkpointing. {folder.how_to_resume()}"
        ) from error
    except (Exception, SystemExit, Hung) as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise CannotRun(f"the disk is full: {error}. {folder.how_to_resume()}") from error
        raise TrainingFailed(describe(error, package)) from error
