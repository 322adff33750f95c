"""A user's own model: a transformer, a diffusers pipeline and a vLLM-Omni port that no library knows.

Tests copy this file into a project. Subclasses change one convention on both sides.
"""

import numpy as np
import torch
from diffusers import AutoencoderKL, ConfigMixin, DiffusionPipeline, FlowMatchEulerDiscreteScheduler, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.image_processor import VaeImageProcessor
from diffusers.utils.torch_utils import randn_tensor
from torch import nn
from transformers import AutoTokenizer, T5EncoderModel
from vllm_omni.diffusion.data import DiffusionOutput


class ToyBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, tokens):
        query, key, value = self.mix(self.norm(tokens)).chunk(3, dim=-1)
        return tokens + self.project(nn.functional.scaled_dot_product_attention(query, key, value))


class ToyTransformer(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self, in_channels=64, hidden_size=32, joint_attention_dim=48, num_layers=2):
        super().__init__()
        self.image_in, self.text_in = nn.Linear(in_channels, hidden_size), nn.Linear(joint_attention_dim, hidden_size)
        self.time_in, self.place_in = nn.Linear(2, hidden_size), nn.Linear(3, hidden_size)
        self.blocks = nn.ModuleList(ToyBlock(hidden_size) for _ in range(num_layers))
        self.image_out = nn.Linear(hidden_size, in_channels)

    def forward(self, patches, time, caption, place_ids):
        time = self.time_in(torch.stack([time.sin(), time.cos()], dim=-1))[:, None]
        image = self.image_in(patches) + self.place_in(place_ids.float().sin().to(patches.dtype)) + time
        tokens = torch.cat([self.text_in(caption), image], dim=1)
        for block in self.blocks:
            tokens = block(tokens)
        return (self.image_out(tokens[:, caption.shape[1] :]),)


class Conventions:
    """The sampling loop, which the pipeline and its port share."""

    def frame(self, prompt):
        return f"A picture of: {prompt}"

    def time(self, t):
        return t / 1000

    def join(self, target, condition, dim):
        return torch.cat([target, condition], dim)

    def crop(self, output, size):
        return output[:, :size]

    def guide(self, positive, negative, scale, step):
        return negative + scale * (positive - negative)

    def velocity(self, prediction):
        return prediction

    def sigmas(self, steps):
        return np.linspace(1, 1 / steps, steps)

    def after_step(self, latents):
        return latents

    def encode(self, prompt, count):
        ids = self.tokenizer(self.frame(prompt), padding="max_length", truncation=True, max_length=48).input_ids
        return self.text_encoder(torch.tensor([ids]))[0].repeat(count, 1, 1)

    def sample(self, prompt, negative, image, height, width, steps, scale, count, generator, output_type):
        captions = [self.encode(text, count) for text in ([negative or "", prompt] if scale > 1 else [prompt])]
        rows, columns, dtype = height // 16, width // 16, captions[0].dtype
        latents = randn_tensor((count, rows * columns, 64), generator, dtype=dtype)
        pixels = VaeImageProcessor().preprocess(image, height, width).to(self.vae.dtype)
        condition = nn.functional.pixel_unshuffle(self.vae.encode(pixels).latent_dist.mode(), 2).flatten(2).mT
        places = torch.cartesian_prod(torch.arange(2), torch.arange(rows), torch.arange(columns)).chunk(2)
        self.scheduler.set_timesteps(steps, sigmas=self.sigmas(steps), mu=0.8)
        for step, t in enumerate(self.scheduler.timesteps):
            patches = self.join(latents, condition.to(dtype).repeat(count, 1, 1), 1).repeat(len(captions), 1, 1)
            time = self.time(t).to(dtype).expand(len(patches))
            output = self.transformer(patches, time, caption=torch.cat(captions), place_ids=self.join(*places, 0))[0]
            *unguided, prediction = self.crop(output, rows * columns).chunk(len(captions))
            if unguided:
                prediction = self.guide(prediction, unguided[0], scale, step)
            latents = self.after_step(self.scheduler.step(self.velocity(prediction), t, latents).prev_sample)
        if output_type == "latent":
            return latents
        latents = nn.functional.pixel_shuffle(latents.mT.unflatten(2, (rows, columns)), 2)
        return self.vae.decode(latents.to(self.vae.dtype)).sample


class ToyPipeline(Conventions, DiffusionPipeline):
    def __init__(self, scheduler, tokenizer, text_encoder, vae, transformer):
        super().__init__()
        self.register_modules(
            scheduler=scheduler, tokenizer=tokenizer, text_encoder=text_encoder, vae=vae, transformer=transformer
        )

    @torch.no_grad()
    def __call__(
        self,
        prompt,
        image,
        negative_prompt=None,
        height=512,
        width=512,
        num_inference_steps=20,
        guidance_scale=3.0,
        generator=None,
        output_type="pil",
    ):
        size = height, width, num_inference_steps
        images = self.sample(prompt, negative_prompt, image, *size, guidance_scale, 1, generator, output_type)
        return (VaeImageProcessor().postprocess(images, output_type),)


class ToyPort(Conventions, nn.Module):
    weights_sources = ()

    def __init__(self, *, od_config, prefix=""):
        super().__init__()
        model, dtype = od_config.model, {"torch_dtype": od_config.dtype}
        self.scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(model, subfolder="scheduler")
        self.tokenizer = AutoTokenizer.from_pretrained(f"{model}/tokenizer")
        self.text_encoder = T5EncoderModel.from_pretrained(f"{model}/text_encoder")
        self.vae = AutoencoderKL.from_pretrained(model, subfolder="vae", **dtype)
        self.transformer = ToyTransformer.from_pretrained(model, subfolder="transformer", **dtype)

    def load_weights(self, weights):
        return {name for name, _ in self.named_parameters()}

    def forward(self, req):
        [request], params = req.prompts, req.sampling_params
        inputs = request["prompt"], request.get("negative_prompt"), request["multi_modal_data"]["image"]
        size = params.height, params.width, params.num_inference_steps
        settings = params.guidance_scale, params.num_outputs_per_prompt, params.generator, params.output_type
        return DiffusionOutput(output=self.sample(*inputs, *size, *settings))


class Contrary:
    """Every convention that a profile can turn round, turned round."""

    def time(self, t):
        return (1000 - t) / 250

    def join(self, target, condition, dim):
        return torch.cat([condition, target], dim)

    def crop(self, output, size):
        return output[:, -size:]

    def guide(self, positive, negative, scale, step):
        return positive + scale * (positive - negative)

    def velocity(self, prediction):
        return -prediction


class ContraryPipeline(Contrary, ToyPipeline):
    pass


class ContraryPort(Contrary, ToyPort):
    pass


class ProjectedCfgPipeline(ToyPipeline):
    def guide(self, positive, negative, scale, step):
        negative = negative * (positive * negative).sum() / negative.square().sum()
        return super().guide(positive, negative, scale, step)


class LateCfgPipeline(ToyPipeline):
    def guide(self, positive, negative, scale, step):
        return super().guide(positive, negative, scale if step else 1.0, step)


class SquaredTimePipeline(ToyPipeline):
    def time(self, t):
        return (t / 1000) ** 2


class ScaledVelocityPipeline(ToyPipeline):
    def velocity(self, prediction):
        return prediction / 2


class WrongEndPipeline(ToyPipeline):
    def crop(self, output, size):
        return output[:, -size:]


class BlendedConditionPipeline(ToyPipeline):
    def join(self, target, condition, dim):
        return target + condition if dim else target


class CurvedSigmasPipeline(ToyPipeline):
    def sigmas(self, steps):
        return super().sigmas(steps) ** 2


class ClampingPipeline(ToyPipeline):
    def after_step(self, latents):
        return latents.clamp(-1, 1)


class RewritingPipeline(ToyPipeline):
    def frame(self, prompt):
        return prompt.replace("Cat", "Dog")


class MismatchedPort(ToyPort):
    """Not a port of ToyPipeline: it steps the other way."""

    def velocity(self, prediction):
        return -prediction
