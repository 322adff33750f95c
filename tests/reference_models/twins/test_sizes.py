import diffusers
import pytest
import torch

from adapterkit.reference_models.twins.models import build_model
from adapterkit.reference_models.twins.sizes import shrink_configs, width_of
from tests.reference_models.twins.editing import config


@pytest.mark.parametrize(("family", "layers"), [("Flux2KleinPipeline", 36), ("ZImagePipeline", 3)])
def test_an_encoder_stays_deep_only_where_layers_are_picked_by_number(twin, family, layers):
    assert config(twin(family) / "text_encoder")["num_hidden_layers"] == layers


def test_lesser_encoders_leave_room_for_padding(twin):
    folder = twin("StableDiffusion3Pipeline")
    first, second, main = (width_of(config(folder / f"text_encoder{suffix}")) for suffix in ("", "_2", "_3"))
    transformer = config(folder / "transformer")
    assert transformer["pooled_projection_dim"] == first + second < main == transformer["joint_attention_dim"]
    assert transformer["dual_attention_layers"] == [0]


def test_channels_stay_when_they_happen_to_equal_an_encoders_width():
    model = dict(hidden_size=1024, in_channels=512, latent_dim=512, words=512, guidance_embeds=True)
    shrunk = shrink_configs({"encoder": dict(d_model=512)}, {"model": model})
    assert shrunk["model"] == model | dict(hidden_size=48, words=shrunk["encoder"]["d_model"])


def test_widths_under_unfamiliar_names_follow_their_encoders():
    encoders = {"main": dict(hidden_size=2560, num_layers=36), "lesser": dict(hidden_size=768, num_layers=12)}
    shrunk = shrink_configs(encoders, {"model": dict(dim=3072, words=3 * 2560, pooled_hidden_size=768)})
    assert shrunk == {
        "model": dict(dim=48, words=3 * 48, pooled_hidden_size=16),
        "main": dict(hidden_size=48, num_layers=36),
        "lesser": dict(hidden_size=16, num_layers=3),
    }


@pytest.mark.parametrize(
    ("name", "full_size", "factor"),
    [
        ("AutoencoderKLHunyuanVideo15", dict(block_out_channels=[128, 256, 512, 1024, 1024], layers_per_block=2), 16),
        (
            "AutoencoderKLWan",
            dict(base_dim=160, decoder_base_dim=256, dim_mult=[1, 2, 4, 4], num_res_blocks=2, is_residual=True)
            | dict(z_dim=48, patch_size=2, in_channels=12, out_channels=12),
            16,
        ),
    ],
)
def test_autoencoders_outside_the_families_keep_their_factor(name, full_size, factor):
    vae = build_model(getattr(diffusers, name), shrink_configs({}, {"vae": full_size})["vae"], seed=0)
    with torch.no_grad():
        latents = vae.encode(torch.ones(1, 3, 1, 32, 32)).latent_dist.mode()
        assert latents.shape[-1] == 32 // factor
        assert vae.decode(latents).sample.shape == (1, 3, 1, 32, 32)
