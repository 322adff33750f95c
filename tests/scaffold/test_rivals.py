import shutil
import sys

import pytest

from tests.forking import run_cli
from tests.reference_models.twins.editing import contents
from tests.scaffold.outcomes import refused, succeeded

SD3 = "StableDiffusion3Pipeline"


def ship(checkout, package, source):
    folder = checkout / "verl_omni/pipelines" / package
    folder.mkdir(parents=True)
    for init in (checkout / "verl_omni", folder.parent, folder):
        (init / "__init__.py").touch()
    (folder / "common.py").write_text(f"NAME = {SD3!r}\n")
    (folder / "adapter.py").write_text(source)


def adapter(arguments):
    return f"@DiffusionModelBase.register({arguments})\nclass Shipped: ...\n"


@pytest.mark.parametrize(
    "source",
    [
        adapter(f'"{SD3}", algorithm="flow_grpo"'),
        adapter(f"\n    algorithm='flow_grpo',\n    architecture='{SD3}',\n"),
        "from .common import NAME\n" + adapter("NAME, 'flow_grpo'"),
        f"VllmOmniPipelineBase.register('{SD3}', 'flow_grpo')(Rollout)",
        adapter(f'"{SD3}", algorithm="flow_grpo"') + "def half_written(",
    ],
)
@pytest.mark.parametrize("out", [".", "verl_omni/pipelines", "mine"])
def test_a_key_of_the_checkout_is_refused_even_with_force(tmp_path, source, out):
    ship(tmp_path, "sd3_flow_grpo", source)
    before = contents(tmp_path)
    done = refused(run_cli("new", SD3, "--force", "--out", out, cwd=tmp_path), "sd3_flow_grpo/adapter.py already")
    assert "--out" in done.stderr
    assert contents(tmp_path) == before


def test_another_algorithm_or_a_docstring_is_no_rival(tmp_path):
    example = adapter('"WanPipeline", algorithm="flow_grpo"')
    ship(tmp_path, "wan22_dance_grpo", f"'''{example}'''\n" + adapter('"WanPipeline", algorithm="dance_grpo"'))
    done = succeeded(run_cli("new", "WanPipeline", cwd=tmp_path))
    assert done.stdout.endswith("Next: adapterkit verify verl_omni/pipelines/wan_flow_grpo\n")


def test_force_does_not_take_the_folder_of_a_shipped_package(tmp_path):
    ship(tmp_path, "qwen_image_edit_flow_grpo", adapter('"QwenImageEditPlusPipeline", algorithm="flow_grpo"'))
    before = contents(tmp_path)
    refused(run_cli("new", "QwenImageEditPipeline", "--force", cwd=tmp_path), "a package of the checkout's own")
    assert contents(tmp_path) == before


def test_a_renamed_package_is_a_rival_and_another_project_is_not(tmp_path):
    succeeded(run_cli("new", "My", "--out", "other", cwd=tmp_path))
    succeeded(run_cli("new", "My", cwd=tmp_path))
    shutil.move(tmp_path / "my_flow_grpo", tmp_path / "renamed")
    refused(run_cli("new", "My", "--force", cwd=tmp_path), "renamed/diffusers_training_adapter.py already registers")


def test_a_module_of_the_same_name_is_not_hidden(tmp_path):
    (tmp_path / "my_flow_grpo.py").touch()
    refused(run_cli("new", "My", "--force", cwd=tmp_path), "would hide my_flow_grpo.py")


def test_a_separate_project_may_stand_in_for_an_installed_adapter_and_says_so(tmp_path, monkeypatch):
    ship(tmp_path / "installed", "sd3_flow_grpo", adapter(f'"{SD3}", algorithm="flow_grpo"'))
    monkeypatch.syspath_prepend(tmp_path / "installed")
    monkeypatch.delitem(sys.modules, "verl_omni", raising=False)
    before = contents(tmp_path / "installed")
    done = succeeded(run_cli("new", SD3, "--out", "mine", cwd=tmp_path))
    assert f"has its own adapter for {SD3}" in done.stdout
    assert contents(tmp_path / "installed") == before
