"""The reference families: what the published checkpoints' config files say, at their real size.

A key that is left out has its class's default. Token ids and vocabulary sizes come from `vocabulary.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Vocabulary = Literal["qwen2", "qwen3", "mistral", "clip", "clip-g", "t5"]


@dataclass(frozen=True)
class Part:
    """One folder of a checkpoint."""

    library: str
    class_name: str
    files: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    vocabulary: Vocabulary | None = None
    """The tokenizer that this folder holds, or that the model in it reads."""


def _model(class_name: str, **config: Any) -> Part:
    return Part("diffusers", class_name, {"config.json": {"_class_name": class_name, **config}})


def _scheduler(class_name: str = "FlowMatchEulerDiscreteScheduler", **config: Any) -> Part:
    return Part("diffusers", class_name, {"scheduler_config.json": {"_class_name": class_name, **config}})


def _encoder(class_name: str, vocabulary: Vocabulary | None, **config: Any) -> Part:
    return Part("transformers", class_name, {"config.json": config}, vocabulary)


def _tokenizer(class_name: str, vocabulary: Vocabulary) -> Part:
    return Part("transformers", class_name, vocabulary=vocabulary)


def _size(width: int, layers: int, heads: int, feed_forward: int) -> dict[str, Any]:
    return dict(hidden_size=width, num_hidden_layers=layers, num_attention_heads=heads, intermediate_size=feed_forward)


def _qwen3(class_name: str, width: int, layers: int, heads: int, feed_forward: int, **more: Any) -> Part:
    size = _size(width, layers, heads, feed_forward)
    config = dict(size, num_key_value_heads=8, rope_theta=1e6, tie_word_embeddings=True, **more)
    return _encoder(class_name, "qwen3", **config)


def _image_vae(scaling_factor: float, shift_factor: float) -> Part:
    return _model(
        "AutoencoderKL",
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
        latent_channels=16,
        sample_size=1024,
        scaling_factor=scaling_factor,
        shift_factor=shift_factor,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


_QWEN_VL = _encoder(
    "Qwen2_5_VLForConditionalGeneration",
    "qwen2",
    text_config=dict(
        **_size(3584, 28, 28, 18944),
        num_key_value_heads=4,
        max_position_embeddings=128000,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    ),
    vision_config=dict(hidden_size=1280, out_hidden_size=3584),
)
_QWEN_PIXELS = dict(processor_class="Qwen2VLProcessor", size={"shortest_edge": 3136, "longest_edge": 12845056})
_QWEN_PROCESSOR = Part(
    "transformers",
    "Qwen2VLProcessor",
    {
        "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessor", **_QWEN_PIXELS},
        "video_preprocessor_config.json": {"video_processor_type": "Qwen2VLVideoProcessor", **_QWEN_PIXELS},
    },
    "qwen2",
)
_T5_XXL = dict(d_model=4096, d_ff=10240, num_layers=24, num_heads=64, feed_forward_proj="gated-gelu")
_CLIP_L = dict(**_size(768, 12, 12, 3072), projection_dim=768)
_FLUX_SCHEDULER = _scheduler(shift=3.0, use_dynamic_shifting=True)
_FLUX_VAE = _image_vae(0.3611, 0.1159)

_QWEN_IMAGE = dict(
    scheduler=_scheduler(use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02),
    text_encoder=_QWEN_VL,
    tokenizer=_tokenizer("Qwen2Tokenizer", "qwen2"),
    transformer=_model("QwenImageTransformer2DModel"),
    vae=_model("AutoencoderKLQwenImage"),
)
_FLUX = dict(
    scheduler=_FLUX_SCHEDULER,
    text_encoder=_encoder("CLIPTextModel", "clip", **_CLIP_L),
    text_encoder_2=_encoder("T5EncoderModel", "t5", **_T5_XXL),
    tokenizer=_tokenizer("CLIPTokenizer", "clip"),
    tokenizer_2=_tokenizer("T5Tokenizer", "t5"),
    transformer=_model("FluxTransformer2DModel", guidance_embeds=True),
    vae=_FLUX_VAE,
)
_FLUX2 = dict(
    scheduler=_FLUX_SCHEDULER,
    text_encoder=_encoder(
        "Mistral3ForConditionalGeneration",
        "mistral",
        text_config=dict(
            **_size(5120, 40, 32, 32768),
            model_type="mistral",
            num_key_value_heads=8,
            head_dim=128,
            rms_norm_eps=1e-5,
            rope_theta=1e9,
            sliding_window=None,
        ),
        tie_word_embeddings=False,
    ),
    tokenizer=Part(
        "transformers",
        "PixtralProcessor",
        {
            "preprocessor_config.json": {"image_processor_type": "PixtralImageProcessor", "patch_size": 14},
            "processor_config.json": {"processor_class": "PixtralProcessor", "patch_size": 14, "spatial_merge_size": 2},
        },
        "mistral",
    ),
    transformer=_model("Flux2Transformer2DModel"),
    vae=_model("AutoencoderKLFlux2"),
)
_KLEIN = dict(
    _FLUX2,
    text_encoder=_qwen3("Qwen3ForCausalLM", 2560, 36, 32, 9728),
    tokenizer=_tokenizer("Qwen2Tokenizer", "qwen3"),
    transformer=_model(
        "Flux2Transformer2DModel",
        num_layers=5,
        num_single_layers=20,
        num_attention_heads=24,
        joint_attention_dim=7680,
        guidance_embeds=False,
    ),
)
_SD3 = dict(
    scheduler=_scheduler(shift=3.0),
    text_encoder=_encoder("CLIPTextModelWithProjection", "clip", **_CLIP_L),
    text_encoder_2=_encoder(
        "CLIPTextModelWithProjection", "clip-g", **_size(1280, 32, 20, 5120), projection_dim=1280, hidden_act="gelu"
    ),
    text_encoder_3=_encoder("T5EncoderModel", "t5", **_T5_XXL),
    tokenizer=_tokenizer("CLIPTokenizer", "clip"),
    tokenizer_2=_tokenizer("CLIPTokenizer", "clip-g"),
    tokenizer_3=_tokenizer("T5Tokenizer", "t5"),
    transformer=_model(
        "SD3Transformer2DModel",
        num_layers=24,
        num_attention_heads=24,
        caption_projection_dim=1536,
        pos_embed_max_size=384,
        dual_attention_layers=list(range(13)),
        qk_norm="rms_norm",
    ),
    vae=_image_vae(1.5305, 0.0609),
)
_LONGCAT = dict(
    scheduler=_FLUX_SCHEDULER,
    text_encoder=_QWEN_VL,
    text_processor=_QWEN_PROCESSOR,
    # diffusers reads the processor from text_processor/, and vLLM-Omni from tokenizer/.
    tokenizer=Part("transformers", "Qwen2Tokenizer", _QWEN_PROCESSOR.files, "qwen2"),
    transformer=_model("LongCatImageTransformer2DModel", num_layers=10, num_single_layers=20),
    vae=_FLUX_VAE,
)
_OVIS = dict(
    scheduler=_FLUX_SCHEDULER,
    text_encoder=_qwen3("Qwen3Model", 2048, 28, 16, 6144),
    tokenizer=_tokenizer("Qwen2Tokenizer", "qwen3"),
    transformer=_model("OvisImageTransformer2DModel"),
    vae=_FLUX_VAE,
)
_Z_IMAGE = dict(
    scheduler=_scheduler(shift=6.0),
    text_encoder=_qwen3("Qwen3Model", 2560, 36, 32, 9728, architectures=["Qwen3ForCausalLM"]),
    tokenizer=_tokenizer("Qwen2Tokenizer", "qwen3"),
    transformer=_model("ZImageTransformer2DModel", axes_lens=[1536, 512, 512]),
    vae=_FLUX_VAE,
)
_WAN = dict(
    scheduler=_scheduler(
        "UniPCMultistepScheduler", prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    ),
    text_encoder=_encoder("UMT5EncoderModel", "t5", **_T5_XXL),
    tokenizer=_tokenizer("T5Tokenizer", "t5"),
    transformer=_model("WanTransformer3DModel"),
    vae=_model("AutoencoderKLWan"),
)
_WAN_IMAGE_TO_VIDEO = dict(
    _WAN,
    image_encoder=_encoder(
        "CLIPVisionModelWithProjection",
        None,
        **_size(1280, 32, 16, 5120),
        projection_dim=1024,
        patch_size=14,
        hidden_act="gelu",
    ),
    image_processor=Part(
        "transformers",
        "CLIPImageProcessor",
        {
            "preprocessor_config.json": {
                "image_processor_type": "CLIPImageProcessor",
                "do_center_crop": False,
                "size": {"height": 224, "width": 224},
            }
        },
    ),
    transformer=_model("WanTransformer3DModel", in_channels=36, image_dim=1280, added_kv_proj_dim=5120),
)

PARTS: Mapping[str, Mapping[str, Part]] = {
    "QwenImagePipeline": _QWEN_IMAGE,
    "QwenImageEditPipeline": dict(_QWEN_IMAGE, processor=_QWEN_PROCESSOR),
    "QwenImageEditPlusPipeline": dict(_QWEN_IMAGE, processor=_QWEN_PROCESSOR),
    "FluxPipeline": _FLUX,
    "FluxKontextPipeline": _FLUX,
    "Flux2Pipeline": _FLUX2,
    "Flux2KleinPipeline": _KLEIN,
    "StableDiffusion3Pipeline": _SD3,
    "LongCatImagePipeline": _LONGCAT,
    "LongCatImageEditPipeline": _LONGCAT,
    "OvisImagePipeline": _OVIS,
    "ZImagePipeline": _Z_IMAGE,
    "WanPipeline": _WAN,
    "WanImageToVideoPipeline": _WAN_IMAGE_TO_VIDEO,
}
FAMILIES = tuple(PARTS)
