import ast
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from adapterkit.project.discovery import find_packages
from adapterkit.reference_models.twins.profile import stored_profile, stored_profiles
from adapterkit.scaffold.target import MAX_NAME, Target
from tests.forking import run_cli
from tests.reference_models.twins.editing import contents
from tests.scaffold.outcomes import code_lines, passes_ruff, refused, succeeded

ADAPTER = "my_edit_flow_grpo/diffusers_training_adapter.py"


def test_the_documented_files_are_written(tmp_path):
    done = succeeded(run_cli("new", "MyEditPipeline", cwd=tmp_path))
    assert set(contents(tmp_path)) == {
        "my_edit_flow_grpo/__init__.py",
        ADAPTER,
        "my_edit_flow_grpo/vllm_omni_rollout_adapter.py",
        "tests/pipelines/test_my_edit_on_cpu.py",
        "tests/special_e2e/run_flowgrpo_my_edit.sh",
        "examples/flowgrpo_trainer/my_edit/README.md",
        "examples/flowgrpo_trainer/my_edit/prepare_data.py",
        "examples/flowgrpo_trainer/my_edit/run_my_edit_lora.sh",
    }
    assert "starts from QwenImageEditPlusPipeline" in done.stdout and "--rollout-base" in done.stdout
    assert os.access(tmp_path / "tests/special_e2e/run_flowgrpo_my_edit.sh", os.X_OK)
    assert ": adapterkit new MyEditPipeline\n" in (tmp_path / "my_edit_flow_grpo/__init__.py").read_text()


def test_no_heavy_library_is_imported(tmp_path):
    script = "import sys; from adapterkit.cli import app; app(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, "new", "MyEditPipeline"], cwd=tmp_path, text=True)
    assert not {"torch", "diffusers", "numpy"} & set(output.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("name", "slug", "edits"),
    [
        ("MyImagePipeline", "my_image", False),
        ("CreditPipeline", "credit", False),
        ("LimitedEditionPipeline", "limited_edition", False),
        ("SD3EditingPipeline", "sd3_editing", True),
        ("MyI2IPipeline", "my_i2i", True),
        ("MyImg2ImgPipeline", "my_img2_img", True),
        ("WanImageToVideoPipeline", "wan_image_to_video", True),
        ("Pipeline", "pipeline", False),
    ],
)
def test_what_follows_from_a_name(name, slug, edits):
    target = Target(name, Path(), "")
    assert (target.slug, target.suggests_editing) == (slug, edits)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["my-pipeline"], "must be a class name"),
        (["../Up"], "must be a class name"),
        (["class"], "must be a class name"),
        ([""], "must be a class name"),
        (["My\n"], "must be a class name"),
        (["A" * (MAX_NAME + 1)], "the limit is"),
        (["My", "--like", "Nothing"], "not a reference family"),
        (["My", "--like", ""], "--like is empty"),
        (["FluxPipeline", "--like", "WanPipeline"], "a family of its own"),
        (["HiDreamImagePipeline"], "add --from"),
        (["My", "--like", "FluxPipeline", "--from", "."], "exclude each other"),
        (["My", "--like", "FluxPipeline", "--mode", "edit"], "has no edit mode"),
        (["My", "--like", "FluxPipeline", "--extends", "a:B"], "takes none"),
        (["My", "--extends", "os; import x:B"], "takes module:Class"),
        (["My", "--extends", "a.import:B"], "takes module:Class"),
        (["My", "--pipeline", "a:B"], "add --from"),
        (["My", "--from", "."], "no model_index.json"),
        (["My", "--profile", "missing.json"], "cannot read the profile"),
    ],
)
def test_bad_input_changes_nothing(tmp_path, arguments, cause):
    refused(run_cli("new", *arguments, cwd=tmp_path), cause)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"negate": True}, "negate: Extra inputs"),
        ({"recipe": {"guidance": 1}}, "recipe.guidance"),
        ({"timestep": {"divisor": 0}}, "timestep.divisor"),
        ({"rollout_base": "os:system('x')"}, "rollout_base"),
        ({"prompt": {"tokenizers": {"tokenizer\n": None}}}, "prompt.tokenizers"),
        ({"prompt": {"tokenizers": {"tokenizer": "t5"}}}, "extra_tokenizers"),
        ({"concat": {}}, "max_images"),
    ],
)
def test_a_bad_profile_is_refused_by_its_field(tmp_path, change, cause):
    profile = json.loads(stored_profile("QwenImagePipeline").to_json()) | change
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    refused(run_cli("new", "My", "--profile", "profile.json", cwd=tmp_path), cause)


def test_a_profile_may_start_with_a_byte_order_mark(tmp_path):
    (tmp_path / "profile.json").write_text(stored_profile("FluxPipeline").to_json(), encoding="utf-8-sig")
    succeeded(run_cli("new", "My", "--profile", "profile.json", cwd=tmp_path))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("profile.json", "1 MiB"), ("pyproject.toml", "1 MiB"), ("tests/checkpoints/my_profile.json", "already exists")],
)
def test_a_huge_file_is_refused_unread(tmp_path, name, cause):
    (tmp_path / "profile.json").write_text(stored_profile("FluxPipeline").to_json())
    (tmp_path / "tests/checkpoints").mkdir(parents=True)
    with open(tmp_path / name, "wb") as sparse:
        sparse.truncate(1 << 40)
    refused(run_cli("new", "My", "--profile", "profile.json", cwd=tmp_path), cause)


def test_a_dry_run_prints_the_plan_of_a_real_one(tmp_path):
    dry = succeeded(run_cli("new", "MyEditPipeline", "--out", "new/folder", "--dry-run", cwd=tmp_path))
    assert not list(tmp_path.iterdir())
    real = succeeded(run_cli("new", "MyEditPipeline", "--out", "new/folder", cwd=tmp_path))
    assert dry.stdout.splitlines()[:-1] == real.stdout.splitlines()[:-1]


def test_nothing_is_overwritten_without_force(tmp_path):
    succeeded(run_cli("new", "MyEditPipeline", cwd=tmp_path))
    fresh = contents(tmp_path)
    (tmp_path / ADAPTER).write_text("mine")
    (tmp_path / "my_edit_flow_grpo/__init__.py").unlink()
    edited = contents(tmp_path)
    refused(run_cli("new", "MyEditPipeline", cwd=tmp_path), "already exists")
    assert contents(tmp_path) == edited
    done = succeeded(run_cli("new", "MyEditPipeline", "--force", cwd=tmp_path))
    assert f"overwrite  {ADAPTER}" in done.stdout and ".adapterkit/backups/1" in done.stdout
    copies = {f".adapterkit/backups/1/{ADAPTER}": b"mine", ".adapterkit/backups/1/.gitignore": b"*\n"}
    assert contents(tmp_path) == fresh | copies


def test_the_suggested_command_keeps_every_round_of_edits(tmp_path):
    done = succeeded(run_cli("new", "MyEditPipeline", "--out", "my project", cwd=tmp_path))
    [suggested] = [shlex.split(line) for line in done.stdout.splitlines() if "--force" in line]
    assert suggested[-3:] == ["--out", "my project", "--force"]
    (tmp_path / "flux.json").write_text(stored_profile("FluxKontextPipeline").to_json())
    again = ["new", "MyEditPipeline", "--profile", "flux.json", *suggested[-3:]]
    project = tmp_path / "my project"
    for edit in ("first", "second"):
        (project / ADAPTER).write_text(edit)
        before = contents(project)
        succeeded(run_cli(*again, "--dry-run", cwd=tmp_path))
        assert contents(project) == before
        succeeded(run_cli(*again, cwd=tmp_path))
    assert [(project / f".adapterkit/backups/{number}" / ADAPTER).read_text() for number in "12"] == ["first", "second"]
    assert [package.path for package in find_packages([project])] == [project / "my_edit_flow_grpo"]


def test_a_setting_is_replaced_only_with_force_and_a_copy(tmp_path):
    (tmp_path / "flux.json").write_text(stored_profile("FluxPipeline").to_json())
    before = "[tool.adapterkit.packages.my_flow_grpo]\npipeline = 'mine:Mine'  # why\n"
    (tmp_path / "pyproject.toml").write_text(before)
    refused(run_cli("new", "My", "--profile", "flux.json", cwd=tmp_path), "already has pipeline = 'mine:Mine'")
    succeeded(run_cli("new", "My", "--profile", "flux.json", "--force", cwd=tmp_path))
    assert 'pipeline = "diffusers:FluxPipeline"  # why' in (tmp_path / "pyproject.toml").read_text()
    assert (tmp_path / ".adapterkit/backups/1/pyproject.toml").read_text() == before


def test_settings_after_dotted_keys_and_a_byte_order_mark_keep_their_meaning(tmp_path):
    (tmp_path / "flux.json").write_text(stored_profile("FluxPipeline").to_json())
    before = '[tool.adapterkit]\npackages.a.exempt = "x"\ncontracts = ["ours"]\n'
    (tmp_path / "pyproject.toml").write_text(before, encoding="utf-8-sig")
    succeeded(run_cli("new", "My", "--profile", "flux.json", cwd=tmp_path))
    [package] = find_packages([tmp_path])
    assert (package.contract_modules, package.profile) == (("ours",), tmp_path / "tests/checkpoints/my_profile.json")


def test_a_new_table_does_not_hide_the_settings_above(tmp_path):
    (tmp_path / "flux.json").write_text(stored_profile("FluxPipeline").to_json())
    (tmp_path / "pyproject.toml").write_text('[tool.adapterkit]\ncontracts = ["ours"]\n')
    refused(run_cli("new", "My", "--profile", "flux.json", "--out", "sub", cwd=tmp_path), "would hide the settings")
    assert not (tmp_path / "sub").exists()


def test_a_folder_may_link_to_another_file_system(tmp_path, other_file_system):
    (tmp_path / "examples").symlink_to(other_file_system)
    succeeded(run_cli("new", "My", cwd=tmp_path))
    fresh = contents(other_file_system)
    (other_file_system / "flowgrpo_trainer/my/README.md").write_text("mine")
    succeeded(run_cli("new", "My", "--force", cwd=tmp_path))
    assert contents(other_file_system) == fresh
    assert (tmp_path / ".adapterkit/backups/1/examples/flowgrpo_trainer/my/README.md").read_text() == "mine"


@pytest.mark.parametrize("obstacle", ["my_edit_flow_grpo", f"{ADAPTER}/inside"])
def test_a_file_or_folder_in_the_way_stops_everything(tmp_path, obstacle):
    (tmp_path / obstacle).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / obstacle).touch()
    refused(run_cli("new", "MyEditPipeline", "--force", cwd=tmp_path), "cannot write")
    assert set(contents(tmp_path)) == {obstacle}


def test_pyproject_keeps_what_it_held_and_odd_text_stays_text(tmp_path):
    name = "a 'b' \"c\" $(d) {{ e }} [red]\n\x1b文.json"
    (tmp_path / name).write_text(stored_profile("FluxPipeline").to_json())
    before = '# mine\n[project]\nname = "x"  # kept\n\n[tool.adapterkit.packages.my_flow_grpo]\nexempt = "why"\n'
    (tmp_path / "pyproject.toml").write_text(before)
    done = succeeded(run_cli("new", "My", "--profile", name, cwd=tmp_path))
    assert "\x1b" not in done.stdout
    after = (tmp_path / "pyproject.toml").read_text()
    assert after.startswith(before) and 'profile = "tests/checkpoints/my_profile.json"' in after
    assert len(ast.parse((tmp_path / "my_flow_grpo/__init__.py").read_bytes()).body) == 4
    succeeded(run_cli("new", "My", "--profile", name, "--force", cwd=tmp_path))
    assert (tmp_path / "pyproject.toml").read_text() == after


def test_a_package_from_a_family_is_not_left_pointing_at_an_earlier_profile(tmp_path):
    (tmp_path / "flux.json").write_text(stored_profile("FluxPipeline").to_json())
    (tmp_path / "pyproject.toml").write_text('[tool.adapterkit.packages.my_flow_grpo]\nmodel = "org/mine"\n')
    before = (tmp_path / "pyproject.toml").read_text()
    succeeded(run_cli("new", "My", "--profile", "flux.json", cwd=tmp_path))
    succeeded(run_cli("new", "My", "--like", "WanPipeline", "--force", cwd=tmp_path))
    assert (tmp_path / "pyproject.toml").read_text() == before


@pytest.mark.parametrize("text", ["[tool", "tool = 1"])
def test_a_broken_pyproject_is_left_alone(tmp_path, text):
    (tmp_path / "profile.json").write_text(stored_profile("FluxPipeline").to_json())
    (tmp_path / "pyproject.toml").write_text(text)
    refused(run_cli("new", "My", "--profile", "profile.json", cwd=tmp_path), "pyproject.toml")
    assert len(contents(tmp_path)) == 2


def test_in_a_checkout_the_package_is_wired_in_once_under_the_checkouts_licence(tmp_path):
    licence = "# The licence\n# of this checkout\n\n"
    (tmp_path / "verl_omni/pipelines").mkdir(parents=True)
    (tmp_path / "verl_omni/pipelines/__init__.py").write_text(licence + "from .a import *\n")
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/index.md").write_text("```{toctree}\n:caption: Examples\n\n```\n")
    succeeded(run_cli("new", "MyEditPipeline", cwd=tmp_path))
    once = contents(tmp_path)
    assert b"from .my_edit_flow_grpo import *" in once["verl_omni/pipelines/__init__.py"]
    assert all(text.startswith(licence.encode()) for path, text in once.items() if path.endswith(".py"))
    assert (
        once["docs/examples/my_edit/flowgrpo_trainer_my_edit.md"] == once["examples/flowgrpo_trainer/my_edit/README.md"]
    )
    succeeded(run_cli("new", "MyEditPipeline", "--force", cwd=tmp_path))
    assert contents(tmp_path) == once


def test_an_edit_adapter_extends_a_text_to_image_one_with_its_hooks_alone(engine, tmp_path):
    succeeded(run_cli("new", "MyImagePipeline", "--like", "FluxPipeline", cwd=tmp_path))
    parent = "my_image_flow_grpo:MyImageFlowGRPO"
    succeeded(run_cli("new", "MyEditPipeline", "--like", "FluxKontextPipeline", "--extends", parent, cwd=tmp_path))
    adapter = ast.parse((tmp_path / ADAPTER).read_text()).body[-1]
    assert [base.id for base in adapter.bases] == ["DiffusionI2IModelBase", "MyImageFlowGRPO"]
    assert [node.name for node in adapter.body[1:]] == ["prepare_condition", "inject_condition"]
    succeeded(run_cli("verify", "my_edit_flow_grpo", "--examples", 1, cwd=tmp_path))


@pytest.fixture(scope="module")
def every_package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    for number, profile in enumerate(stored_profiles().values()):
        mode = "edit" if profile.takes_images else "text"
        succeeded(run_cli("new", f"Model{number}Pipeline", "--like", profile.family, "--mode", mode, cwd=folder))
    for arguments in (["A"], ["LongEdit" * 7], ["ChildEdit", "--extends", "a_flow_grpo:AFlowGRPO"]):
        succeeded(run_cli("new", *arguments, cwd=folder))
    return folder


def test_generated_code_passes_ruff(every_package):
    passes_ruff(every_package, *every_package.glob("*_flow_grpo"), "tests")


def test_a_package_never_imports_adapterkit(every_package):
    for package in every_package.glob("*_flow_grpo"):
        assert not any("adapterkit" in line for line in code_lines(package)), package.name
