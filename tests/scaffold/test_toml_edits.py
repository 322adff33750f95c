import pytest
import tomlkit
from hypothesis import given, settings
from hypothesis import strategies as st

from adapterkit.scaffold.toml_edits import tomllib, values, with_value, without_value

ENTRY = ("tool", "adapterkit", "packages", "my")
SETTINGS = {
    ("project", "name"): '"x"',
    ("project", "readme"): '"""\n[tool.adapterkit.packages.my]\nmodel = "quoted"\n}"""',
    ("tool", "other", "model"): "nan",
    ("tool", "other", "nested"): "[\n  [1],\n  {a = 2},\n]",
    ("tool", "adapterkit", "contracts"): '["ours"]',
    ("tool", "adapterkit", "known-failures", "a"): "'why'",
    ("tool", "adapterkit", "packages", "a", "model"): '"theirs"',
    (*ENTRY, "exempt"): '"it \\"is\\" # so"',
    (*ENTRY, "model"): "'old'",
    (*ENTRY, "recipe", "resolution"): "64",
}


@st.composite
def documents(draw):
    """Some of the settings in any order, with each table spelt as a header, as dotted keys or inline."""
    sections = []

    def spelt(key):
        return draw(st.sampled_from([".", " . "])).join(draw(st.sampled_from([name, f'"{name}"'])) for name in key)

    def pairs(table, path, prefix, may_have_headers):
        for name in dict.fromkeys(key[0] for key in table):
            inner = {key[1:]: value for key, value in table.items() if key[0] == name}
            if () in inner:
                yield f"{spelt((*prefix, name))} = {inner[()]}"
                continue
            style = draw(st.sampled_from(["dotted", "inline", *["header"] * 2 * may_have_headers]))
            if style == "dotted":
                yield from pairs(inner, (*path, name), (*prefix, name), may_have_headers)
            elif style == "inline":
                yield f"{spelt((*prefix, name))} = {{ {', '.join(pairs(inner, (), (), False))} }}"
            elif (lines := list(pairs(inner, (*path, name), (), True))) or draw(st.booleans()):
                sections.append("\n".join([f"[{spelt((*path, name))}]  # note", *lines]))

    keys = draw(st.lists(st.sampled_from(list(SETTINGS)), unique=True))
    top = list(pairs({key: SETTINGS[key] for key in keys}, (), (), True))
    text = "\n".join([*top, *draw(st.permutations(sections))]) + draw(st.sampled_from(["", "\n", "\n# the end"]))
    return draw(st.sampled_from(["", "\ufeff"])) + text.replace("\n", draw(st.sampled_from(["\n", "\r\n"])))


def tools(text):
    """As `verify` reads them."""
    return tomlkit.parse(text.removeprefix("\ufeff")).unwrap().get("tool", {}).get("adapterkit", {})


@settings(max_examples=200)
@given(documents())
def test_an_edit_means_the_old_settings_and_the_new_ones(text):
    model, profile = (*ENTRY, "model"), (*ENTRY, "profile")
    expected = tomllib.loads(text.removeprefix("\ufeff"), parse_float=str)
    table = expected
    for name in ENTRY:
        table = table.setdefault(name, {})
    table |= {"model": './a "b"', "profile": "p"}

    edited = with_value(with_value(text, model, './a "b"'), profile, "p")

    assert tomllib.loads(edited.removeprefix("\ufeff"), parse_float=str) == expected
    assert tools(edited) == expected["tool"]["adapterkit"]
    assert (edited.count("\ufeff"), edited.count("#")) == (text.count("\ufeff"), text.count("#"))
    assert "\r\n" not in text or edited.count("\n") == edited.count("\r\n")
    without_model = {key: value for key, value in values(text).items() if key != model}
    assert values(without_value(without_value(edited, model), profile)) == without_model


@pytest.mark.parametrize("text", ["tool = 1", "[[tool.adapterkit]]", "tool.adapterkit.packages.my.model = 1"])
def test_what_is_no_table_or_no_string_is_refused(text):
    with pytest.raises(ValueError, match="must be a string, with only tables above it"):
        with_value(text, (*ENTRY, "model"), "new")
