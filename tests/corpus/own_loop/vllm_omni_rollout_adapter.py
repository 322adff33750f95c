import copy
from types import SimpleNamespace

import torch
from verl_omni.pipelines.diffusion_rollout_output import rollout_output, wrap_rollout_postprocessor
from verl_omni.pipelines.model_base import VllmOmniPipelineBase
from verl_omni.pipelines.schedulers import FlowMatchSDEDiscreteScheduler
from verl_omni.pipelines.utils import ImageGenerationRequest
from vllm_omni.diffusion.data import DiffusionOutput
from vllm_omni.diffusion.models.qwen_image import pipeline_qwen_image_edit_plus as stock
from vllm_omni.diffusion.registry import register_diffusion_model

from .diffusers_training_adapter import guide

pre_process = stock.get_qwen_image_edit_plus_pre_process_func


def post_process(od_config):
    return wrap_rollout_postprocessor(stock.get_qwen_image_edit_plus_post_process_func(od_config))


def draw_window(settings, steps, generator):
    size = settings.get("sde_window_size")
    if size is None:
        size, low, high = steps - 1, 0, steps - 1
    else:
        low, high = settings.get("sde_window_range") or (0, steps - 1)
    if size < 1 or low + size > min(high, steps):
        raise ValueError(f"a window of {size} steps does not fit into steps {low} to {high} of {steps}")
    first = generator[0] if isinstance(generator, list) else generator
    start = int(torch.randint(low, high - size + 1, (), generator=first, device=first.device))
    return range(start, start + size)


@VllmOmniPipelineBase.register("MyEditPipeline", algorithm="flow_grpo")
class EditRollout(stock.QwenImageEditPlusPipeline):
    supports_request_batch = True
    supports_step_execution = True

    def __init__(self, *, od_config, prefix=""):
        super().__init__(od_config=od_config, prefix=prefix)
        self.scheduler = FlowMatchSDEDiscreteScheduler.from_config(self.scheduler.config)

    def map_lora_update_to_engine(self, tensors, config):
        return {name.replace("to_out.0", "to_out"): tensor for name, tensor in tensors.items()}, config

    def embed(self, ids, images, copies):
        ids = torch.tensor([ids], device=self.device)
        vision = self.processor.image_processor(images=images, return_tensors="pt").to(self.device)
        output = self.text_encoder(ids, attention_mask=torch.ones_like(ids), **vision, output_hidden_states=True)
        embeds = output.hidden_states[-1][:, self.prompt_template_encode_start_idx :].repeat(copies, 1, 1)
        return embeds, torch.ones(embeds.shape[:2], dtype=torch.long, device=self.device)

    def prepare_encode(self, state):
        prompt, params = state.prompt, state.sampling
        settings, steps, copies = params.extra_args, params.num_inference_steps, params.num_outputs_per_prompt
        images = ImageGenerationRequest.from_request_payload(prompt).images
        if not images:
            raise ValueError("MyEditPipeline needs a condition image")
        if "prompt_token_ids" not in prompt:  # the warm-up
            text = self.prompt_template_encode.format("<|image_pad|>")
            prompt["prompt_token_ids"] = self.processor(text=[text], images=images)["input_ids"][0]
            settings.update(sde_window_size=1, sde_window_range=(0, 1), noise_level=0.7, sde_type="sde")
        run = state.extra["run"] = SimpleNamespace(scale=params.true_cfg_scale or 0, latents=[], scores=[], times=[])
        run.text = [self.embed(prompt["prompt_token_ids"], images, copies)]
        if run.scale > 1:
            if "negative_prompt_ids" not in prompt:
                raise ValueError("true_cfg_scale > 1 needs a negative prompt")
            run.text.append(self.embed(prompt["negative_prompt_ids"], images, copies))
        prepared = prompt["additional_information"]
        height, width = params.height, params.width
        latents, run.condition = self.prepare_latents(
            prepared["vae_images"], copies, 16, height, width, self.od_config.dtype, self.device, params.generator
        )
        grids = [(1, h // 16, w // 16) for w, h in [(width, height), *prepared["vae_image_sizes"]]]
        run.shapes = [grids] * copies
        state.latents = latents.float()
        state.timesteps, _ = self.prepare_timesteps(steps, None, latents.shape[1])
        state.scheduler = copy.deepcopy(self.scheduler)
        state.scheduler.set_begin_index(0)
        run.window = draw_window(settings, steps, params.generator)
        return state

    def predict(self, state):
        run, tokens = state.extra["run"], state.latents.shape[1]
        hidden = torch.cat([state.latents, run.condition], dim=1).to(self.od_config.dtype)
        timestep = state.timesteps[state.step_index].expand(len(hidden)) / 1000
        branches = [
            self.transformer(
                hidden_states=hidden,
                timestep=timestep,
                encoder_hidden_states=embeds,
                encoder_hidden_states_mask=mask,
                img_shapes=run.shapes,
                txt_seq_lens=[embeds.shape[1]] * len(hidden),
                return_dict=False,
            )[0][:, :tokens]
            for embeds, mask in run.text
        ]
        return guide(*branches, run.scale) if len(branches) == 2 else branches[0]

    def denoise_step(self, batch, states):
        return torch.cat([self.predict(state) for state in states])

    def step_scheduler(self, state, velocity):
        run, settings, time = state.extra["run"], state.sampling.extra_args, state.timesteps[state.step_index]
        inside = state.step_index in run.window
        after, score, _, _ = state.scheduler.step(
            velocity.float(),
            time,
            state.latents,
            generator=state.sampling.generator,
            noise_level=settings["noise_level"] if inside else 0.0,
            sde_type=settings["sde_type"],
            return_dict=False,
        )
        if inside:
            run.latents += [after] if run.latents else [state.latents, after]
            run.scores.append(score)
            run.times.append(time.expand(len(after)))
        state.latents, state.step_index = after, state.step_index + 1

    def post_decode(self, state):
        run, params, config = state.extra["run"], state.sampling, self.vae.config
        latents = self._unpack_latents(state.latents, params.height, params.width, self.vae_scale_factor)
        std, mean = (latents.new_tensor(each).view(-1, 1, 1, 1) for each in (config.latents_std, config.latents_mean))
        image = self.vae.decode((latents * std + mean).to(self.vae.dtype), return_dict=False)[0][:, :, 0]
        text = {}
        for prefix, (embeds, mask) in zip(("", "negative_"), run.text, strict=False):
            text.update({f"{prefix}prompt_embeds": embeds, f"{prefix}prompt_embeds_mask": mask})
        return rollout_output(
            media=image,
            trajectory_latents=torch.stack(run.latents, dim=1),
            trajectory_log_probs=torch.stack(run.scores, dim=1) if params.extra_args.get("logprobs") else None,
            trajectory_timesteps=torch.stack(run.times, dim=1),
            prompt_embeddings=text,
            rl={"condition_image_latents": run.condition, "img_shapes": run.shapes},
        )

    def forward(self, req) -> list[DiffusionOutput]:
        states = [
            SimpleNamespace(prompt=each.prompt, sampling=each.sampling_params, extra={}, step_index=0)
            for each in req.requests
        ]
        for state in states:
            self.prepare_encode(state)
        for _ in states[0].timesteps:
            for state in states:
                self.step_scheduler(state, self.predict(state))
        return [self.post_decode(state) for state in states]


register_diffusion_model("MyEditPipeline", __name__, "EditRollout", "pre_process", "post_process")
