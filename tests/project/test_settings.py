import re

import pytest

from adapterkit.errors import CannotRun
from adapterkit.project.discovery import find_packages
from adapterkit.records import ExtraTokenizer


@pytest.fixture
def package_with(tmp_path):
    (tmp_path / "src/pkg").mkdir(parents=True)
    (tmp_path / "src/pkg/diffusers_training_adapter.py").touch()

    def find(toml, model=None):
        (tmp_path / "pyproject.toml").write_text(toml)
        [package] = find_packages([tmp_path / "src"], model)
        return package

    return find


def test_settings_reach_the_package(package_with, tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "src/pyproject.toml").write_text("[project]\nname = 'nearer, but silent'")

    package = package_with(
        """
        [tool.adapterkit]
        contracts = ["checks"]
        known-failures = { a = "everywhere", b = "everywhere" }

        [tool.adapterkit.packages.pkg]
        model = "configs"
        pipeline = "mine:Pipeline"
        profile = "profile.json"
        exempt = "needs a cluster"
        known-failures = { b = "here" }

        [tool.adapterkit.packages.pkg.recipe]
        true_cfg_scale = 4
        lora_targets = ["to_q"]
        extra_tokenizers.t5 = { path = "tokenizer_2", max_length = 77 }
        """
    )

    assert (package.model, package.profile) == (str(tmp_path / "configs"), tmp_path / "profile.json")
    assert (package.pipeline, package.exempt) == ("mine:Pipeline", "needs a cluster")
    assert package.known_failures == {"a": "everywhere", "b": "here"}
    assert package.contract_modules == ("checks",)
    assert package.recipe == {
        "true_cfg_scale": 4.0,
        "lora_targets": ("to_q",),
        "extra_tokenizers": {"t5": ExtraTokenizer("tokenizer_2", 77)},
    }
    assert package.search_path[:2] == [tmp_path / "src", tmp_path]


def test_a_hub_id_stays_one_and_the_option_wins(package_with, tmp_path, monkeypatch):
    toml = "tool.adapterkit.packages.pkg.model = 'Org/Model'"
    monkeypatch.chdir(tmp_path / "src")

    assert package_with(toml).model == "Org/Model"
    assert package_with(toml, model="pkg").model == str(tmp_path / "src/pkg")


def test_a_package_outside_the_project_takes_the_current_folders_settings(package_with, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/pyproject.toml").write_text("tool.adapterkit.packages.pkg.exempt = 'not ours'")
    monkeypatch.chdir(tmp_path / "mine")

    assert package_with("").exempt == "not ours"


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ("known_failures = {}", "tool.adapterkit.known_failures: no such setting"),
        ("known-failures = ['a']", "known-failures: Input should be a valid dictionary"),
        ("known-failures = {a = ' '}", "known-failures.a: it must not be empty"),
        ("known-failures = {a = true}", "known-failures.a: Input should be a valid string"),
        ("contracts = 'checks'", "contracts: Input should be a valid list"),
        ("packages.pkg.modle = 'x'", "packages.pkg.modle: no such setting"),
        ("packages.pkg.exempt = ''", "exempt: it must not be empty"),
        ("packages.pkg.recipe.colour = 1", "packages.pkg.recipe.colour: no such setting"),
        ("packages.pkg.recipe.max_images = 'many'", "recipe.max_images: Input should be a valid integer"),
        ("packages.pkg.recipe.extra_tokenizers.t5 = {}", "t5.path: Field required"),
        ("contracts = [", "pyproject.toml: "),
        pytest.param("contracts = " + "[" * 5000, "pyproject.toml: ", id="deep"),
        pytest.param("#" * (2 << 20), "larger than the limit", id="huge"),
    ],
)
def test_bad_settings_name_their_cause(package_with, toml, cause):
    with pytest.raises(CannotRun, match=re.escape(cause)):
        package_with(f"[tool.adapterkit]\n{toml}")


def test_a_misspelt_entry_is_not_passed_over(tmp_path):
    (tmp_path / "my_edit_flow_grpo").mkdir()
    (tmp_path / "my_edit_flow_grpo/diffusers_training_adapter.py").touch()
    (tmp_path / "pyproject.toml").write_text("[tool.adapterkit.packages.my_edit_flowgrpo]\nmodel = './mine'")
    with pytest.raises(CannotRun, match="no such folder; is it my_edit_flow_grpo"):
        find_packages([tmp_path])
