import json
import sys
from pkgutil import resolve_name

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.build import write_twin
from adapterkit.reference_models.twins.profile import stored_profile, stored_profiles
from adapterkit.reference_models.twins.trace import trace_profile
from tests.forking import in_fork

RENAMED = """
from pkgutil import resolve_name

class Pipeline(resolve_name({0.pipeline!r})):
    pass

class Port(resolve_name({0.rollout_base!r})):
    pass
"""
QUICK = ("QwenImageEditPlusPipeline", "StableDiffusion3Pipeline", "WanPipeline", "ZImagePipeline")


@pytest.mark.parametrize(
    "key", [pytest.param(key, marks=[] if key in QUICK else pytest.mark.full) for key in stored_profiles()]
)
def test_a_renamed_pipeline_traces_to_its_stored_profile(engine, tmp_path, key):
    stored = stored_profiles()[key]
    (tmp_path / "renamed.py").write_text(RENAMED.format(stored))

    def traced():
        sys.path.append(str(tmp_path))
        write_twin(stored.family, tmp_path / "twin", class_name="Pipeline")
        return trace_profile(tmp_path / "twin", "renamed:Pipeline", "renamed:Port", stored.takes_images)

    assert in_fork(traced) == stored.model_copy(update={"pipeline": "renamed:Pipeline", "rollout_base": "renamed:Port"})


def test_the_mask_repair_follows_the_transformer_whatever_the_port(engine, tmp_path):
    stored = stored_profile("QwenImagePipeline")

    def traced():
        write_twin(stored.family, tmp_path / "twin")
        return trace_profile(tmp_path / "twin", stored.pipeline, "torch.nn:Module")

    assert in_fork(traced).fixups.model_dump(exclude_defaults=True) == {"ulysses_patch": stored.fixups.ulysses_patch}


def outcome_with(family, folder, **index):
    """The trace of a family's twin whose model_index.json has these entries, or why it is refused."""
    stored, twin = stored_profile(family), folder / "twin"
    write_twin(family, twin)
    file = twin / "model_index.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | index))
    (twin / "transformer_2").symlink_to("transformer")
    try:
        return trace_profile(twin, stored.pipeline, stored.rollout_base)
    except CannotRun as error:
        return str(error)


@pytest.mark.parametrize(
    ("index", "feature"),
    [
        ({"transformer_2": ["diffusers", "WanTransformer3DModel"], "boundary_ratio": 0.9}, "several experts"),
        ({"expand_timesteps": True}, "per-token timesteps"),
    ],
)
def test_variants_of_wan_are_refused_by_their_feature(engine, tmp_path, index, feature):
    assert feature in in_fork(outcome_with, "WanPipeline", tmp_path, **index)


def test_a_distilled_checkpoint_has_no_cfg(engine, tmp_path):
    assert in_fork(outcome_with, "Flux2KleinPipeline", tmp_path, is_distilled=True).cfg is None


# One contraction only: the pipeline itself garbles a prompt that has two different ones.
@given(st.lists(st.sampled_from([" it's ", " a ", "'", '"', "\u201c", "\u201d", "\u2018", "\u2019", "字", " "])))
@example(['a sign: "OPEN 24" and ', "'it's shut'", ' "no end'])
def test_the_chat_template_cuts_quotations_where_the_pipeline_does(parts):
    text, profile = "".join(parts), stored_profile("LongCatImagePipeline")
    stock = resolve_name("diffusers.pipelines.longcat_image.pipeline_longcat_image:split_quotation")(text)
    [rendered], _ = render_jinja_template([[{"content": text}]], chat_template=profile.recipe.chat_template)
    expected = [piece for part, is_quoted in stock for piece in (part if is_quoted else [part])]
    assert list(filter(None, rendered.split(profile.prompt.separator_token))) == expected
