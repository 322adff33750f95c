"""Find the nearest case that a package accepts, when it refuses the size, the CFG or the SDE type of ours."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, get_args

from adapterkit.contracts.cases import SQUARE, WIDE, Case, Size
from adapterkit.contracts.refusals import is_refusal, note_refusal
from adapterkit.records import Recipe, SdeType

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject
    from adapterkit.contracts.trial import Trial

COARSE_GRID = 64
LARGE_SIDE = 256

Change = dict[str, Any]
"""Some fields of a case."""


def _geometries(case: Case, recipe: Recipe) -> list[Change]:
    """Small before large, and oblong before square, since a square hides swapped axes."""
    image, recipes = case.image_size, (recipe.resolution, recipe.resolution)
    pairs = [(size, image) for size in (case.size, image, _on_coarse_grid(case.size), _on_coarse_grid(image))]
    pairs += [(SQUARE, SQUARE), (WIDE, WIDE), (_on_coarse_grid(SQUARE), SQUARE)]
    pairs += [(_enlarged(case.size), image), (_enlarged(image), image), (_enlarged(SQUARE), SQUARE)]
    pairs += [(_enlarged(image), _enlarged(image)), (recipes, SQUARE), (recipes, recipes)]
    return [{"size": size, "image_size": image_size} for size, image_size in dict.fromkeys(pairs)]


def _on_coarse_grid(size: Size) -> Size:
    height, width = (side + -side % COARSE_GRID for side in size)
    return height, width


def _enlarged(size: Size) -> Size:
    height, width = (side * LARGE_SIDE // min(size) for side in size)
    return _on_coarse_grid((height, width))


def _guidances(case: Case, recipe: Recipe) -> list[Change]:
    true_scales = dict.fromkeys([case.true_cfg_scale, recipe.true_cfg_scale])
    scales = dict.fromkeys([case.guidance_scale, recipe.guidance_scale])
    return [{"true_cfg_scale": true_scale, "guidance_scale": scale} for scale in scales for true_scale in true_scales]


def _sde_types(case: Case, recipe: Recipe) -> list[Change]:
    return [{"sde_type": kind} for kind in dict.fromkeys([case.sde_type, *get_args(SdeType)])]


ASPECTS: tuple[Callable[[Case, Recipe], list[Change]], ...] = (_geometries, _guidances, _sde_types)
"""Each lists the case's own values first, and then what may stand in for them."""


class Acceptance:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def trial(self, case: Case) -> Trial:
        """The trial of this case or, if the rollout refuses it, of the nearest that is accepted."""
        trial = self.subject.trial(case)
        try:
            trial.roll_out()
            trial.policy.sigmas(trial.sampling)
        except Exception as error:
            if not is_refusal(error, self.subject):
                raise
            return self.subject.trial(self.nearest(case))
        return trial

    @cached_property
    def plainest(self) -> Case | None:
        """The simplest case that both sides accept, if there is one."""
        options = [aspect(Case(), self.subject.policy.model.recipe) for aspect in ASPECTS]
        for geometry, guidance, sde_type in itertools.product(*options):
            case = Case(**geometry, **guidance, **sde_type)
            if self._refusal(case) is None:
                return case
        return None

    def nearest(self, case: Case) -> Case:
        """Keep all of the case that the package accepts. Each aspect is tried alone, in the plainest case."""
        if self.plainest is None:
            return case
        for aspect in ASPECTS:
            own, *others = aspect(case, self.subject.policy.model.recipe)
            if refusal := self._refusal(self.plainest.but(**own)):
                note_refusal(self.subject, self._described(own), refusal)
                accepted = (other for other in others if not self._refusal(self.plainest.but(**other)))
                case = case.but(**next(accepted, {name: getattr(self.plainest, name) for name in own}))
        return case

    def _refusal(self, case: Case) -> Exception | None:
        try:
            self.subject.trial(case).replay()
        except Exception as error:
            # A crash is no refusal: the case is kept, so that the contract meets the crash itself.
            return error if is_refusal(error, self.subject) else None
        return None

    def _described(self, change: Change) -> str:
        if "size" not in change:
            return ", ".join(f"{name} {value}" for name, value in change.items() if value is not None)
        size = "{}x{}".format(*change["size"])
        if not self.subject.policy.model.recipe.max_images:
            return size
        return "{} from a {}x{} image".format(size, *change["image_size"])
