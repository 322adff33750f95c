"""From the command line's options to a finished run."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from adapterkit import hosts
from adapterkit.errors import CannotRun
from adapterkit.hosts.policy import Model, Policy, Setup
from adapterkit.project import frames
from adapterkit.project.dataset import Table, read_rows
from adapterkit.project.discovery import find_packages
from adapterkit.project.importing import make_importable
from adapterkit.project.package import Package
from adapterkit.records import Row
from adapterkit.reference_models.flowgrpo.failures import describe, explained, is_out_of_memory
from adapterkit.reference_models.flowgrpo.fingerprints import Fingerprints, WatchedRows, changes, fingerprints
from adapterkit.reference_models.flowgrpo.folder import RunFolder
from adapterkit.reference_models.flowgrpo.learning import is_tied
from adapterkit.reference_models.flowgrpo.prompts import synthetic_rows
from adapterkit.reference_models.flowgrpo.ranks import Ranks, launched_ranks
from adapterkit.reference_models.flowgrpo.rewards import MEANINGS, Reward, load_reward
from adapterkit.reference_models.flowgrpo.settings import Settings, check_options, choose_settings, resumed_options
from adapterkit.reference_models.flowgrpo.supervisor import Allow, supervise
from adapterkit.reference_models.twins.checkpoint import INDEX, TINY_WIDTH, open_checkpoint
from adapterkit.reference_models.twins.sizes import width_of
from adapterkit.terminal import printable

TINY_TIMEOUT = 120


def launch(
    path: Path,
    options: Mapping[str, Any],
    device: str | None,
    out: Path | None,
    resume: bool,
    timeout: int | None,
    accept_changes: bool,
) -> None:
    """Train the one package under `path`. `options` holds the fields of `Settings` that the user set."""
    if accept_changes and not resume:
        raise CannotRun("--accept-changes goes with --resume")
    ranks = launched_ranks()
    folder = RunFolder(out, resume, writes=ranks.leads)
    with folder.claimed() as saved, tempfile.TemporaryDirectory(prefix="adapterkit-") as workdir:
        package = _one_package(path, options.get("model") or (saved.model if saved else None))
        options = {**options, "package": package.name, "model": package.model}
        if saved:
            options = resumed_options(saved, options)
        check_options(options, ranks.count)
        if options.get("data"):
            Table(Path(options["data"]))  # Refuses a bad file before the engines load.
        known_tiny = _is_known_tiny(package.model)
        if "reward" not in options and not known_tiny and _is_wide(package.model):
            raise _reward_wanted()
        run = _Run(package, options, device, timeout, known_tiny, accept_changes, folder, ranks, Path(workdir))
        try:
            supervise(package, run.preload, run.work)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(folder.how_to_resume()) from None
    if ranks.leads:
        print(printable(f"Every check held. The metrics, samples and LoRA are in {folder.path}"))


@dataclass
class _Run:
    """What the supervised process does. Only it may ask for the GPU, since CUDA does not survive a fork."""

    package: Package
    options: Mapping[str, Any]
    chosen_device: str | None
    timeout: int | None
    known_tiny: bool
    accept_changes: bool
    folder: RunFolder
    ranks: Ranks
    workdir: Path

    @cached_property
    def device(self) -> str:
        return self.chosen_device or ("cuda" if torch.cuda.is_available() else "cpu")

    def preload(self) -> None:
        with explained(self.package, self.folder):
            hosts.preload([self.package], self.device)

    def work(self, allow: Allow) -> None:
        os.register_at_fork(after_in_child=self.folder.stop_writing)
        options = {"precision": "bf16" if self.device == "cuda" else "fp32", **self.options}
        setup = Setup(self.package, self.workdir, self.device, options["precision"], shrink=False, place_module=False)
        with explained(self.package, self.folder), self.ranks.joined(self.device):
            allow(self._seconds(tiny=False))  # A reward may have a model of its own to download.
            make_importable(self.package)
            reward = load_reward(options.get("reward", Settings.reward))
            allow(self._seconds(self.known_tiny))
            policy = hosts.open_policy(setup)
            if "reward" not in options and not policy.model.tiny:
                raise _reward_wanted()
            allow(0)  # A large dataset takes its time, and runs none of the user's code.
            settings = choose_settings(options, policy.model, self.device, self.ranks.count)
            recipe, size = policy.model.recipe, (settings.width, settings.height)
            rows = read_rows(Path(settings.data), recipe) if settings.data else synthetic_rows(recipe, size)
            found = self._track_inputs(settings, policy.model)
            if settings.data:
                rows = WatchedRows(rows, Path(settings.data), found["data"])
            restart_clock = partial(allow, self._seconds(policy.model.tiny and not settings.compile))
            restart_clock()
            self._train(policy, settings, rows, reward, restart_clock)

    def _track_inputs(self, settings: Settings, model: Model) -> Fingerprints:
        """Refuse to continue from a checkpoint that other rows, another reward or other weights led to."""
        is_own = settings.model and not model.path.is_relative_to(self.workdir)
        before, now = self.folder.fingerprints, fingerprints(settings, model.path if is_own else None)
        changed = changes(before, now, settings) if before is not None else []
        if changed and self.folder.has_checkpoint and not self.accept_changes:
            raise CannotRun(
                f"changed since the run in {self.folder.path} began: {', '.join(changed)}. "
                "Restore that, start a new run, or pass --accept-changes to continue all the same"
            )
        self.folder.fingerprints = now
        return now

    def _seconds(self, tiny: bool) -> int:
        if self.timeout is not None:
            return self.timeout
        return TINY_TIMEOUT if tiny else 0

    def _train(
        self, policy: Policy, settings: Settings, rows: Sequence[Row], reward: Reward, restart_clock: Callable[[], None]
    ) -> None:
        # These import PEFT, which takes seconds that bad input should not wait for.
        from adapterkit.reference_models.flowgrpo.loop import Trainer
        from adapterkit.reference_models.flowgrpo.placement import prepare_lora

        if policy.model.tiny:
            torch.set_num_threads(1)  # On tensors this small, more threads only wait for each other.
        console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not self.ranks.leads)

        def say(text: str) -> None:
            console.print(printable(text))

        say(_header(policy, settings, self.ranks))

        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[summary]}"))
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            bar = progress.add_task("training", total=settings.steps, summary="")
            _load_weights(policy)
            lora = prepare_lora(policy, settings, self.ranks)
            for metrics in Trainer(policy, lora, settings, rows, reward, self.folder, self.ranks, say).run():
                restart_clock()
                progress.update(bar, completed=metrics["step"], summary=f"reward {metrics['reward_mean']:.4g}")
                if not console.is_terminal or metrics["step"] == settings.steps or is_tied(metrics):
                    say(_summary(metrics))


def _is_known_tiny(model: str | None) -> bool:
    """Also refuses a broken folder before the engines load. A Hub id is not looked up yet."""
    if model is None or not os.path.exists(Path(model, INDEX)):
        return model is None
    checkpoint = open_checkpoint(model, weights=False)
    return checkpoint.is_tiny or not checkpoint.weight_files


def _is_wide(model: str | None) -> bool:
    """Whether the configs alone show a real checkpoint, before any weights are downloaded or loaded."""
    models = open_checkpoint(model, weights=False).models.values() if model else ()
    return any(width_of(each.config or {}) > TINY_WIDTH for each in models)


def _reward_wanted() -> CannotRun:
    built_in = ", ".join(f"{name} ({meaning})" for name, meaning in MEANINGS.items())
    return CannotRun(f"a real checkpoint needs --reward: your own module:function, or one of {built_in}")


def _load_weights(policy: Policy) -> None:
    """An error that passes through none of the user's code is the checkpoint's, not the package's."""
    package = policy.setup.package
    try:
        _ = policy.rollout_module, policy.module
    except CannotRun:
        raise
    except Exception as error:
        if is_out_of_memory(error) or frames.culprit(frames.of_exception(error), package):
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
    meaning = f" ({MEANINGS[settings.reward]})" if settings.reward in MEANINGS else ""
    return (
        f"{setup.package.name} | host {policy.host} | {policy.model.description} | {machine} | seed {settings.seed} | "
        f"reward {settings.reward}{meaning}"
    )


def _summary(metrics: Mapping[str, float]) -> str:
    figures = (
        "step {step}: reward {reward_mean:.4g}, gradient norm {grad_norm:.2g}, ratio error {ratio_max_error:.1g}, "
        "{seconds:.2f} s"
    ).format_map(metrics)
    return (
        f"{figures}; the rewards tie in every group, so it learned nothing from them" if is_tied(metrics) else figures
    )
