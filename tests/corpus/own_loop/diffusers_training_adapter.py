from pathlib import Path

import diffusers
import numpy as np
import torch
from diffusers.pipelines.qwenimage.pipeline_qwenimage import calculate_shift
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_name
from verl_omni.models.diffusers.qwen_image import apply_qwen_image_ulysses_mask_fix
from verl_omni.pipelines.model_base import DiffusionI2IModelBase, DiffusionModelBase
from verl_omni.pipelines.schedulers import FlowMatchSDEDiscreteScheduler

if diffusers.__version__ < "0.40":
    apply_qwen_image_ulysses_mask_fix()


def guide(positive, negative, scale):
    guided = negative + scale * (positive - negative)
    return guided * positive.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True)


@DiffusionModelBase.register("MyEditPipeline", algorithm="flow_grpo")
class EditModel(DiffusionI2IModelBase):
    @classmethod
    def prepare_processor_files(cls, model_path):
        config = Path(model_path, "processor", "config.json")
        if not config.exists():
            config.write_text('{"model_type": "qwen2_vl"}')

    @classmethod
    def build_scheduler(cls, model_config):
        scheduler = FlowMatchSDEDiscreteScheduler.from_pretrained(model_config.local_path, subfolder="scheduler")
        cls.set_timesteps(scheduler, model_config, get_device_name())
        return scheduler

    @classmethod
    def set_timesteps(cls, scheduler, model_config, device):
        steps, config = model_config.pipeline.num_inference_steps, scheduler.config
        tokens = (model_config.pipeline.height // 16) * (model_config.pipeline.width // 16)
        mu = calculate_shift(
            tokens, config.base_image_seq_len, config.max_image_seq_len, config.base_shift, config.max_shift
        )
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=mu, device=device)

    @classmethod
    def prepare_model_inputs(
        cls, module, model_config, latents, timesteps, embeds, mask, negative_embeds, negative_mask, micro_batch, step
    ):
        shared = {"hidden_states": latents[:, step], "timestep": timesteps[:, step] / 1000, "return_dict": False}
        positive = {**shared, "encoder_hidden_states": embeds, "encoder_hidden_states_mask": mask}
        if model_config.pipeline.true_cfg_scale <= 1:
            return positive, None
        if not isinstance(negative_embeds, torch.Tensor):
            raise ValueError("true_cfg_scale > 1 needs negative embeddings")
        negative = {**shared, "encoder_hidden_states": negative_embeds, "encoder_hidden_states_mask": negative_mask}
        return positive, negative

    @classmethod
    def prepare_condition(cls, micro_batch, latents, step):
        condition = micro_batch.get("condition_image_latents", None)
        if condition is None:
            return None
        shapes = tu.get(micro_batch, "img_shapes")
        return {"image_latents": condition, "img_shapes": shapes, "sp_size": tu.get(micro_batch, "sp_size")}

    @classmethod
    def inject_condition(cls, positive, negative, condition):
        positive, negative = super().inject_condition(positive, negative, condition)
        tokens = positive["hidden_states"].shape[1]
        if tokens % condition["sp_size"]:
            raise ValueError(f"{tokens} tokens do not divide over {condition['sp_size']} ranks")
        for inputs in filter(None, (positive, negative)):
            inputs["img_shapes"] = condition["img_shapes"]
        return positive, negative

    @classmethod
    def forward_and_sample_previous_step(cls, module, scheduler, model_config, positive, negative, batch, step):
        velocity = cls.forward(module, model_config, positive)
        if negative is not None:
            unguided = cls.forward(module, model_config, negative)
            velocity = guide(velocity, unguided, model_config.pipeline.true_cfg_scale)
        _, log_prob, mean, std, sqrt_dt = scheduler.sample_previous_step(
            sample=batch["all_latents"][:, step],
            model_output=velocity.float(),
            timestep=batch["all_timesteps"][:, step],
            prev_sample=batch["all_latents"][:, step + 1],
            noise_level=model_config.algo.noise_level,
            sde_type=model_config.algo.sde_type,
            return_sqrt_dt=True,
        )
        return log_prob, mean, std, sqrt_dt
