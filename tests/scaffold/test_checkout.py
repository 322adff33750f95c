import ast
import subprocess

import pytest

from adapterkit.errors import CannotRun
from adapterkit.scaffold.checkout import DOCS_INDEX, GPU_SMOKE, PIPELINES, edited_files, links

FILES = {
    PIPELINES: """from . import (
    a_grpo,
    m10_grpo,
)
from .a_grpo import *  # noqa: F401, F403
from .m10_grpo import *  # noqa: F401, F403

__all__ = list(a_grpo.__all__)
__all__ += list(m10_grpo.__all__)
""",
    GPU_SMOKE: """run_test() { echo "$@"; }
function gpu_smoke_summary { echo done; }
CUDA_DEVICE_LIST=0,1 NUM_GPUS=2 diffusion_trainer_args=(a=1)
run_test 0 first
run_test 6 second

gpu_smoke_summary
""",
    DOCS_INDEX: "```{toctree}\n:caption: Examples\n\nexamples/a.md\n```\n\n```{toctree}\n:caption: More\n\nb.md\n```\n",
}


def write(checkout, files):
    for path, text in files.items():
        (checkout / path).parent.mkdir(parents=True, exist_ok=True)
        (checkout / path).write_text(text)
    return checkout


@pytest.mark.parametrize(
    ("package", "order"),
    [("m9_grpo", "a_grpo m9_grpo m10_grpo"), ("z_grpo", "a_grpo m10_grpo z_grpo"), ("a", "a a_grpo m10_grpo")],
)
def test_the_package_joins_all_three_lists_in_sorted_order(tmp_path, package, order):
    assert edited_files(write(tmp_path, FILES), package, "m")[PIPELINES].splitlines() == [
        "from . import (",
        *(f"    {name}," for name in order.split()),
        ")",
        *(f"from .{name} import *  # noqa: F401, F403" for name in order.split()),
        "",
        "__all__ = list(a_grpo.__all__)",
        "__all__ += list(m10_grpo.__all__)",
        f"__all__ += list({package}.__all__)",
    ]


def test_the_smoke_test_runs_last_under_the_next_id(tmp_path):
    script = edited_files(write(tmp_path, FILES), "m_grpo", "m")[GPU_SMOKE]
    assert subprocess.check_output(["bash", "-c", script], text=True).splitlines()[-2:] == [
        "7 FlowGRPO m e2e env CUDA_VISIBLE_DEVICES=0,1 NUM_GPUS=2 bash tests/special_e2e/run_flowgrpo_m.sh a=1",
        "done",
    ]


def test_the_readme_is_linked_into_the_docs_and_listed(tmp_path):
    index = edited_files(write(tmp_path, FILES), "m_grpo", "m")[DOCS_INDEX]
    [(link, target)] = links(tmp_path, "m").items()
    assert f"examples/a.md\n{link.relative_to('docs')}\n```" in index
    assert (tmp_path / link.parent / target).resolve() == tmp_path / "examples/flowgrpo_trainer/m/README.md"


@pytest.mark.parametrize("modules", ["(\n    # why\n    a_grpo,  # first\n)", "a_grpo  # why", "(\n    a_grpo\n)"])
def test_comments_and_line_endings_stay(tmp_path, modules):
    files = FILES | {PIPELINES: f"from . import {modules}\nfrom .a_grpo import *\n"}
    write(tmp_path, {path: text.replace("\n", "\r\n") for path, text in files.items()})
    edited = edited_files(tmp_path, "m_grpo", "m")
    for path, text in edited.items():
        assert set(text.split("\r\n")) > set(files[path].split("\n"))
    assert {"a_grpo", "m_grpo"} < {
        node.name for node in ast.walk(ast.parse(edited[PIPELINES])) if type(node) is ast.alias
    }


def test_a_second_run_changes_nothing(tmp_path):
    write(tmp_path, edited_files(write(tmp_path, FILES), "m_grpo", "m"))
    assert edited_files(tmp_path, "m_grpo", "m") == {}


def test_a_bare_checkout_gets_the_import_alone(tmp_path):
    write(tmp_path, {PIPELINES: ""})
    assert edited_files(tmp_path, "m_grpo", "m") == {PIPELINES: "from .m_grpo import *  # noqa: F401, F403\n"}
    assert links(tmp_path, "m") == {}


@pytest.mark.parametrize("path", FILES, ids=str)
def test_a_file_in_an_unknown_form_is_named(tmp_path, path):
    with pytest.raises(CannotRun, match=path.name):
        edited_files(write(tmp_path, {**FILES, path: "("}), "m_grpo", "m")
