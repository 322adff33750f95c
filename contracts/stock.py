"""The pipeline that says what is right: stock diffusers, or stock vLLM-Omni where a package follows it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from adapterkit.calls import Difference, compare, evaluations, unmatched
from adapterkit.contracts.cases import Case
from adapterkit.contracts.definition import NotApplicable, Violation
from adapterkit.contracts.reference import LayoutError, Reference, follow
from adapterkit.contracts.trial import SIGMA_TOLERANCE, TOLERANCE, Trial, holds
from adapterkit.records import Row, Sampling
from adapterkit.reference_models.twins.checkpoint import read_checkpoint
from adapterkit.reference_models.twins.classes import import_class

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject

PROBE = Case(guidance_scale=1.0)
SOLVER_TOLERANCE = 5e-3
"""Solvers spread their sigmas between ends that differ by 0.001, which the shift then stretches."""


class Stock:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    @cached_property
    def pipeline(self) -> Any:
        from adapterkit.reference_models.twins.areas import shrink_pixel_areas
        from adapterkit.reference_models.twins.stock import load_stock

        model = self.subject.policy.model
        pipeline = load_stock(model.path, model.pipeline, self.subject.setup.device)
        shrink_pixel_areas()
        return pipeline

    def settle(self) -> Difference | None:
        """Load the pipeline and choose the reference now, on a twin's small pixel areas."""
        return self.engine_departure

    @cached_property
    def probe(self) -> Trial:
        return self.subject.acceptance.trial(PROBE)

    def follow(self, trial: Trial, sample: int) -> Reference:
        if self.engine_departure:
            return self._follow(trial, sample, *self._engine)
        return self._follow(trial, sample, self.pipeline, self._run_diffusers)

    @cached_property
    def engine_departure(self) -> Difference | None:
        """How stock vLLM-Omni differs from diffusers, if it does and the package sides with it."""
        trial = self.probe

        def first_call(pipeline: Any, run: Callable[[Row, Sampling], torch.Tensor]) -> Any:
            return evaluations(self._follow(trial, 0, pipeline, run).steps[trial.first_step(0)].calls)

        rollout = [each for each in trial.rollout_evaluations if holds(each, trial.rollout.latents[0, 0])]
        diffusers = first_call(self.pipeline, self._run_diffusers)
        from_diffusers = unmatched(diffusers, rollout, TOLERANCE)
        if not from_diffusers or not self._engine_runs:
            return None
        engine = first_call(*self._engine)
        from_engine = unmatched(engine, rollout, TOLERANCE)
        return unmatched(diffusers, engine, TOLERANCE)[0] if len(from_engine) < len(from_diffusers) else None

    def schedule_difference(self, trial: Trial) -> Difference | None:
        """How training's sigmas differ from the reference's.

        A multistep solver has no SDE form, so for such a checkpoint Euler steps at its shift will do, as will its own.
        """
        difference = compare("sigmas", trial.references[0].own_sigmas, trial.sigmas, SIGMA_TOLERANCE)
        if difference and (solver := self._multistep_solver):
            solver.set_timesteps(trial.case.steps)
            return compare("sigmas", solver.sigmas, trial.sigmas, SOLVER_TOLERANCE)
        return difference

    def schedule_departure(self, trial: Trial) -> Difference | None:
        """How training's sigmas differ from diffusers', if they are those of stock vLLM-Omni."""
        difference = self.schedule_difference(trial)
        if not difference or not self._engine_runs:
            return None
        engine_sigmas = self._follow(trial, 0, *self._engine).own_sigmas
        tolerance = SOLVER_TOLERANCE if self._multistep_solver else SIGMA_TOLERANCE
        return None if compare("sigmas", engine_sigmas, trial.sigmas, tolerance) else difference

    @cached_property
    def _multistep_solver(self) -> Any:
        """The checkpoint's own scheduler, if an Euler scheduler stands in for it in `pipeline`."""
        saved = read_checkpoint(str(self.subject.policy.model.path)).components["scheduler"]
        if saved.class_name == type(self.pipeline.scheduler).__name__:
            return None
        return import_class(saved.library, saved.class_name).from_pretrained(saved.folder)

    def require_runs(self, trial: Trial) -> None:
        """Where diffusers itself fails, the package's failure says nothing."""
        _require_runs(partial(self._run_diffusers, trial.rows[0], trial.sampling))

    def samplers(self) -> Iterator[tuple[Any, Callable[[Row, Sampling], torch.Tensor]]]:
        """diffusers' pipeline and what runs it, then stock vLLM-Omni's, if that runs without the adapter."""
        yield self.pipeline, self._run_diffusers
        if self._engine_runs:
            yield self._engine

    @cached_property
    def _engine_runs(self) -> bool:
        """A port that does not run without its adapter excuses nothing."""
        if self.subject.setup.package.host != "verl-omni":
            return False
        trial = self.probe
        try:
            self._follow(trial, 0, *self._engine)
        except Exception:
            return False
        return True

    @cached_property
    def _engine(self) -> tuple[Any, Callable[[Row, Sampling], torch.Tensor]]:
        from adapterkit.reference_models.twins.stock import call_parameters

        engine = self.subject.verl.stock_engine()

        def run(row: Row, sampling: Sampling) -> torch.Tensor:
            # A port may add a negative branch that the model was never meant to have.
            has_negative = "negative_prompt" in call_parameters(type(self.pipeline))
            row = row if has_negative else dataclasses.replace(row, negative_prompt=None)
            return self.subject.verl.generate_from_text(engine, row, sampling)

        return engine.pipeline, run

    def _run_diffusers(self, row: Row, sampling: Sampling) -> torch.Tensor:
        from adapterkit.reference_models.twins.stock import stock_arguments

        output = self.pipeline(**stock_arguments(self.pipeline, row, sampling), generator=torch.Generator())
        pixels: torch.Tensor = (output[0][0].float() * 255).round().to(torch.uint8)
        return pixels

    def _follow(
        self, trial: Trial, sample: int, pipeline: Any, run: Callable[[Row, Sampling], torch.Tensor]
    ) -> Reference:
        row, latents, first = trial.rows[sample], trial.rollout.latents[sample], trial.first_step(sample)
        try:
            return follow(pipeline, partial(run, row, trial.sampling), trial.sigmas, first, latents)
        except LayoutError as error:
            raise Violation(
                "the rollout denoises a latent of another size than the stock pipeline",
                str(error),
                self.subject.rollout_code,
            ) from None
        except (ValueError, RuntimeError) as error:
            if trial.case == Case():
                raise
            _require_runs(partial(run, row, trial.sampling))
            message = "the stock pipeline runs this case, but not along the rollout's latents and sigmas"
            raise Violation(message, f"{type(error).__name__}: {error}", self.subject.rollout_code) from None


def _require_runs(run: Callable[[], object]) -> None:
    try:
        run()
    except Exception as error:
        raise NotApplicable(f"the stock pipeline cannot run this case: {error}") from error
