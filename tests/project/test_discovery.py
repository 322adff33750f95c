from importlib.util import find_spec
from pathlib import Path

import pytest

from adapterkit.errors import CannotRun
from adapterkit.project.discovery import find_packages

REGISTERS = '@DiffusionModelBase.register("A", algorithm="flow_grpo")\nclass Training: ...\n'


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode() if isinstance(text, str) else text)


@pytest.mark.parametrize(
    ("files", "host"),
    [
        ({"__init__.py": "", "diffusers_training_adapter.py": "", "vllm_omni_rollout_adapter.py": ""}, "verl-omni"),
        ({"vllm_omni_rollout_adapter.py": "def broken(:"}, "verl-omni"),
        ({"__init__.py": "", "train.py": REGISTERS}, "verl-omni"),
        ({"__init__.py": "", "train.py": REGISTERS + "def broken(:"}, "verl-omni"),
        ({"__init__.py": "", "train.py": REGISTERS.encode() + b"\xff\0"}, "verl-omni"),
        ({"__init__.py": "if True:\n    base.VllmOmniPipelineBase.register('A')(Rollout)"}, "verl-omni"),
        ({"diffusers_training_adapter.py": "", "inner/__init__.py": REGISTERS}, "verl-omni"),
        ({"bundle.py": "from unirl.models import types", "pipeline.py": ""}, "unirl"),
        ({"__init__.py": "", "bundle.py": "from unirl.models.types.bundle import Bundle"}, "unirl"),
        ({"conditions.py": "import unirl", "pipeline.py": "def broken(:"}, "unirl"),
    ],
)
def test_a_package_is_found_however_broken(tmp_path, files, host):
    write(tmp_path / "pkg", files)

    [package] = find_packages([tmp_path])

    assert (package.path, package.module, package.import_root) == (tmp_path / "pkg", "pkg", tmp_path)
    assert (package.host, package.checkout) == (host, None)


@pytest.mark.parametrize(
    "files",
    [
        {"__init__.py": f'"""\n{REGISTERS}"""'},
        {"__init__.py": "", "test_adapter.py": REGISTERS},
        {"__init__.py": "def later():\n    DiffusionModelBase.register('A')"},
        {"pipeline.py": "import diffusers", "config.py": ""},
        {"__init__.py": "", "pipeline.py": "from unirl.models.sd3 import SD3Pipeline"},
        {".hidden/diffusers_training_adapter.py": ""},
        {"build/lib/pkg/diffusers_training_adapter.py": ""},
        {"env/pyvenv.cfg": "", "env/src/pkg/diffusers_training_adapter.py": ""},
    ],
)
def test_look_alikes_are_no_packages(tmp_path, files):
    write(tmp_path, files)

    with pytest.raises(CannotRun, match="no adapter package"):
        find_packages([tmp_path])


def test_a_package_in_a_checkout_has_its_dotted_name(tmp_path):
    inside = "verl_omni/pipelines/my_flow_grpo/diffusers_training_adapter.py"
    write(tmp_path, dict.fromkeys(["verl_omni/__init__.py", "verl_omni/pipelines/__init__.py", inside], ""))

    [package] = find_packages([tmp_path / inside])

    assert package.module == "verl_omni.pipelines.my_flow_grpo"
    assert package.import_root == package.checkout == tmp_path


def test_links_and_overlapping_paths_give_each_package_once(tmp_path):
    write(tmp_path, {"project/a/diffusers_training_adapter.py": "", "elsewhere/b/diffusers_training_adapter.py": ""})
    for name, target in {"b": "elsewhere/b", "again": "project/a", "circle": "project"}.items():
        (tmp_path / "project" / name).symlink_to(tmp_path / target)

    packages = find_packages([tmp_path / "project", tmp_path / "project/a"])

    assert sorted(package.name for package in packages) == ["a", "b"]


@pytest.mark.skipif(not find_spec("unirl"), reason="needs unirl")
def test_the_packages_of_an_installed_unirl():
    packages = {package.module: package for package in find_packages([Path(find_spec("unirl").origin).parent])}

    assert {
        "unirl.models.sd3",
        "unirl.models.qwen3",
        "unirl.models.qwen3_moe",
        "unirl.models.flux2_klein",
    } <= packages.keys()
    assert "unirl.models.types" not in packages
    assert {package.checkout for package in packages.values()} == {None}
