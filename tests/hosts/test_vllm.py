import subprocess
import sys
from importlib.metadata import requires

import pytest

from adapterkit.errors import CannotRun
from adapterkit.hosts.vllm import versions


def test_installing_adapterkit_changes_no_platform():
    probe = (
        "import sys; from importlib.metadata import entry_points\n"
        "groups = ('vllm.platform_plugins', 'vllm_omni.platform_plugins')\n"
        "print([entry_points(group=group)['adapterkit'].load()() for group in groups], 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "[None, None] False\n"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    def install(**releases):
        for name, release in releases.items():
            (folder := tmp_path / f"{name}-{release}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {release}\n")
        monkeypatch.setattr(sys, "path", [str(tmp_path)])

    return install


def test_without_an_engine_the_error_gives_the_install_command(installed):
    installed()
    with pytest.raises(CannotRun, match=r"pip install 'adapterkit\[vllm\]'"):
        versions.require_engine()


def test_a_mismatched_pair_is_refused_in_one_line(installed):
    installed(vllm="0.27.0", vllm_omni="0.30.0", diffusers="0.40.0")
    with pytest.raises(CannotRun, match=r"^vllm-omni 0.30.0 needs vllm 0.30, but vllm 0.27.0 is installed$"):
        versions.require_engine()


@pytest.mark.parametrize(
    ("release", "diffusers", "said"),
    [
        ("0.28.1+cpu", "0.40.0", []),
        ("0.31.0", "0.41.0", ["warning: vllm-omni 0.31.0 is untested; adapterkit follows 0.27, 0.28, 0.30"]),
        ("0.30.0", "0.38.0", ["warning: vllm-omni 0.30.0 is made for diffusers 0.40, not 0.38.0"]),
    ],
)
def test_an_untested_version_is_named_in_one_line(installed, capsys, release, diffusers, said):
    installed(vllm=release, vllm_omni=release, diffusers=diffusers)
    versions.require_engine()
    assert capsys.readouterr().err.splitlines() == said


def test_the_installed_release_asks_for_the_diffusers_that_we_list():
    assert f"diffusers=={versions.installed().diffusers}.0" in requires("vllm-omni")
