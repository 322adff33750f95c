"""The pipeline that says what is right: stock diffusers, or stock vLLM-Omni where a package follows it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from adapterkit.calls import Difference, compare, evaluations, unmatched
from adapterkit.contracts.cases import Case
from adapterkit.contracts.definition import NotApplicable, Violation
from adapterkit.contracts.reference import LayoutError, Reference, follow
from adapterkit.contracts.trial import SIGMA_TOLERANCE, TOLERANCE, Trial, holds
from adapterkit.records import Row, Sampling

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject

PROBE = Case(guidance_scale=1.0)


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

    def follow(self, trial: Trial, sample: int) -> Reference:
        if self.engine_departure:
            return self._follow(trial, sample, *self._engine)
        return self._follow(trial, sample, self.pipeline, self._run_diffusers)

    @cached_property
    def engine_departure(self) -> Difference | None:
        """How stock vLLM-Omni differs from diffusers, if it does and the package sides with it."""
        trial = self.subject.trial(PROBE)

        def first_call(pipeline: Any, run: Callable[[Row, Sampling], torch.Tensor]) -> Any:
            return evaluations(self._follow(trial, 0, pipeline, run).steps[trial.first_step(0)].calls)

        rollout = [each for each in trial.rollout_evaluations if holds(each, trial.rollout.latents[0, 0])]
        diffusers = first_call(self.pipeline, self._run_diffusers)
        from_diffusers = unmatched(diffusers, rollout, TOLERANCE)
        if not from_diffusers or self.subject.setup.package.host != "verl-omni":
            return None
        try:
            engine = first_call(*self._engine)
        except Exception:
            return None  # a pipeline that does not run without its adapter excuses nothing
        from_engine = unmatched(engine, rollout, TOLERANCE)
        return unmatched(diffusers, engine, TOLERANCE)[0] if len(from_engine) < len(from_diffusers) else None

    def schedule_departure(self, trial: Trial) -> Difference | None:
        """How training's sigmas differ from diffusers', if they are those of stock vLLM-Omni."""
        difference = compare("sigmas", trial.references[0].own_sigmas, trial.sigmas, SIGMA_TOLERANCE)
        if not difference or self.subject.setup.package.host != "verl-omni":
            return None
        try:
            engine = self._follow(trial, 0, *self._engine)
        except Exception:
            return None
        return None if compare("sigmas", engine.own_sigmas, trial.sigmas, SIGMA_TOLERANCE) else difference

    def require_runs(self, trial: Trial) -> None:
        """Where diffusers itself fails, the package's failure says nothing."""
        try:
            self._run_diffusers(trial.rows[0], trial.sampling)
        except Exception as error:
            raise NotApplicable(f"the stock pipeline cannot run this case: {error}") from error

    def samplers(self) -> Iterator[tuple[Any, Callable[[Row, Sampling], torch.Tensor]]]:
        """diffusers' pipeline and what runs it, then stock vLLM-Omni's, if that runs without the adapter."""
        yield self.pipeline, self._run_diffusers
        try:
            self._follow(self.subject.trial(PROBE), 0, *self._engine)
        except Exception:
            return
        yield self._engine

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
            return follow(pipeline, lambda: run(row, trial.sampling), trial.sigmas, first, latents)
        except LayoutError as error:
            raise Violation(
                "the rollout denoises a latent of another size than the stock pipeline",
                str(error),
                self.subject.rollout_code,
            ) from None
        except (ValueError, RuntimeError) as error:
            if trial.case == Case():
                raise
            raise NotApplicable(f"the stock pipeline cannot run this case: {error}") from error
