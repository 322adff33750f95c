"""What counts as a refusal, which cases a package then gets, and what the report says of it."""

import json

import pytest

from adapterkit.contracts.refusals import is_deliberate
from tests.corpus.edits import training, write_package
from tests.corpus.faults import OFF_COARSE_GRID, refusing
from tests.corpus.variations import VARIATIONS
from tests.forking import run_cli

ERRORS = {
    "raise ValueError('use a multiple of 64')": True,
    "raise TypeError('use a list')": True,
    "raise NotImplementedError('no CFG')": True,
    "with open(__file__):\n raise ValueError('use a multiple of 64')": True,
    "try: {64: 0}[96]\nexcept KeyError: raise ValueError('use 64') from None": True,
    "try: raise ValueError('too small')\nexcept ValueError as error: raise ValueError(f'height: {error}')": True,
    "raise ValueError": False,
    "raise RuntimeError('use a multiple of 64')": False,
    "assert False, 'use a multiple of 64'": False,
    "int('tall')": False,
    "None + 1": False,
    "try: int('tall')\nexcept ValueError as error: raise error": False,
    "try: 1 / 0\nexcept Exception as error: raise ValueError(f'failed: {error}') from error": False,
    "try: None.shape\nexcept Exception: raise ValueError('unsupported') from None": False,
    "try: {}['mask']\nexcept Exception as error: raise ValueError(f'failed: {error}')": False,
}


@pytest.mark.parametrize("code", ERRORS)
def test_only_an_error_that_is_raised_on_purpose_is_a_refusal(code):
    with pytest.raises(Exception) as raised:
        exec(code)
    assert is_deliberate(raised.value) == ERRORS[code]


def test_an_error_that_the_caller_is_handling_makes_no_crash_of_a_refusal():
    def package():
        raise ValueError("use a multiple of 64")

    def is_refused():
        try:
            package()
        except ValueError as error:
            return is_deliberate(error)

    try:
        raise RuntimeError("a failure that is being shrunk")
    except RuntimeError:
        assert is_refused()


def verify(package, *options):
    finished = run_cli("verify", package, "--format", "json", "--examples", 1, *options)
    return finished.code, {result["id"]: result for result in json.loads(finished.stdout)["results"]}


@pytest.mark.parametrize(
    ("variation", "refused"),
    [
        ("multiples of 64", "96x96 from a 96x96 image: this is not supported"),
        ("sides from 256", "48x96 from a 64x128 image: this is not supported"),
        ("no CFG, as its recipe says", "true_cfg_scale 3.0, guidance_scale 2.5: this is not supported"),
        ("one type of SDE", "sde_type cps: this is not supported"),
    ],
)
def test_a_package_gets_cases_that_it_accepts_and_the_report_lists_the_others(engine, tmp_path, variation, refused):
    code, results = verify(write_package(tmp_path, *VARIATIONS[variation]), "--select", "rollout-output")
    assert (code, results["rollout-output"]["status"]) == (0, "passed")
    assert refused in results["rollout-output"]["refused"]


def test_the_cases_that_stand_in_still_show_swapped_axes(engine, tmp_path):
    swapped = training('= condition["img_shapes"]', '= [[(f, w, h) for f, h, w in x] for x in condition["img_shapes"]]')
    package = write_package(tmp_path, [refusing(OFF_COARSE_GRID), swapped])
    code, results = verify(package, "--select", "position-metadata")
    assert (code, results["position-metadata"]["status"]) == (1, "failed")
