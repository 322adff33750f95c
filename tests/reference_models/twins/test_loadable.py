import shutil

import pytest

from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.checkpoint import open_checkpoint
from adapterkit.reference_models.twins.families import FAMILIES
from adapterkit.reference_models.twins.loadable import check_loadable
from tests.reference_models.twins.editing import edit


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_fits_its_weights(twin, family):
    check_loadable(open_checkpoint(str(twin(family)), weights=True))


@pytest.mark.parametrize(
    ("part", "changes", "cause"),
    [
        ("text_encoder", dict(num_hidden_layers=4), "text_encoder/config.json asks for .* but the files hold"),
        ("text_encoder_3", dict(vocab_size=2**24), "text_encoder_3/config.json asks for .* but the files hold"),
        ("transformer", dict(num_layers=3), "transformer/config.json asks for .* but the files hold"),
        ("transformer", dict(pos_embed_max_size=2**16), "absurd size"),
        ("transformer", dict(num_layers="many"), "describes no SD3Transformer2DModel"),
    ],
)
def test_a_config_that_outgrows_its_weights_is_refused(twin, tmp_path, part, changes, cause):
    checkpoint = shutil.copytree(twin("StableDiffusion3Pipeline"), tmp_path / "checkpoint")
    edit(checkpoint / part / "config.json", **changes)
    with pytest.raises(CannotRun, match=cause):
        check_loadable(open_checkpoint(str(checkpoint), weights=True))
