"""Broken packages, each one defect away from a sound one. A name that starts with an id is a fault that shipped."""

from tests.corpus.edits import INIT, TRAINING, Edit, both, rollout, training


class Fault:
    def __init__(self, name, contract, says, *edits, like=None, headline=None, or_headline=None):
        """A fault that keeps state shows as `or_headline` if that contract's worker has run others before it."""
        self.name, self.contract, self.says, self.edits, self.like = name, contract, says, edits, like
        self.headlines = {headline or contract, or_headline}


def before(edit, line, inserted):
    return edit(line, f"{inserted}\n        {line}")


STEPWISE = "not isinstance(state, SimpleNamespace)"
KEEP = "if inside:\n            run.latents"
ADVANCE = "state.latents, state.step_index = after"
SCHEDULE = "state.scheduler = copy.deepcopy"
WINDOW_CHECK = "if size < 1 or low + size > min(high, steps):"
DRAW = "run.window = draw_window(settings, steps, params.generator)"
RENAME = 'name.replace("to_out.0", "to_out")'
RESULT = "return log_prob, mean, std, sqrt_dt"
INJECTED = 'tokens = positive["hidden_states"].shape[1]'
FIELDS = '"img_shapes": run.shapes}'
PREPARED = 'prepared = prompt["additional_information"]'
OUTPUT = "return rollout_output("
QUERY_NORM = "module.transformer_blocks[0].attn.norm_q"
HOOKS = "@classmethod\n    def build_scheduler"


def hook(signature, body):
    return training(HOOKS, f"@classmethod\n    def {signature}:\n        {body}\n\n    {HOOKS}")


def built_module(change):
    load = "diffusers.QwenImageTransformer2DModel.from_pretrained(config.local_path, subfolder='transformer')"
    return hook("build_module(cls, config, dtype)", f"import diffusers; module = {load}; {change}; return module")


def in_generated(code):
    """Append to a generated package's __init__.py, where `Training` and `Rollout` are its two adapters."""
    names = (
        "Training, Rollout = sorted((globals()[name] for name in __all__[:3] if 'Loop' not in name), key=_is_rollout)"
    )
    return Edit(INIT, None, f"_is_rollout = lambda adapter: hasattr(adapter, 'load_weights')\n{names}\n{code}")


def on_rollout_calls(change):
    return in_generated(f"""
_init = Rollout.__init__
def _hooked_init(self, **arguments):
    _init(self, **arguments)
    self.transformer.register_forward_pre_hook(lambda _, args, kwargs: (args, {change}), with_kwargs=True)
Rollout.__init__ = _hooked_init""")


def on_replay_inputs(change):
    return in_generated(f"""
_prepare = Training.prepare_model_inputs
def _changed(*arguments, **named):
    return tuple(kwargs and {change} for kwargs in _prepare(*arguments, **named))
Training.prepare_model_inputs = _changed""")


def refusing(condition, how='raise ValueError("this is not supported")'):
    """The rollout of `own_loop` does `how` whenever `condition` holds."""
    return before(rollout, "prepared = ", f"if {condition}:\n            {how}")


def recipe(setting):
    return Edit("../pyproject.toml", None, f"[tool.adapterkit.packages.my_flow_grpo.recipe]\n{setting}")


def on_own_port(change):
    """A generated Qwen-Image package whose port is a module of the project."""
    stock = "from vllm_omni.diffusion.models.qwen_image.pipeline_qwen_image import"
    port = f"""{stock} QwenImagePipeline as Stock
class QwenImagePipeline(Stock):
    def __init__(self, *, od_config, prefix=""):
        super().__init__(od_config=od_config, prefix=prefix)
        {change}"""
    return [Edit("../my_port.py", None, port), rollout(stock, "from my_port import")]


QWEN, WAN = "QwenImagePipeline", "WanPipeline"
OFF_COARSE_GRID = "params.height % 64 or params.width % 64"
OBLONG = "params.height != params.width"
STOCK_POST_PROCESS = "stock.get_qwen_image_edit_plus_post_process_func"
NO_CACHE_REFUSAL = rollout('if od_config.cache_backend not in (None, "none"):', "if False:")
NO_EXPERT_REFUSAL = rollout('if getattr(self, "transformer_2", None) is not None:', "if False:")
ZERO_TAKEN_FOR_UNSET = rollout(
    "params.true_cfg_scale or 0", 'params.true_cfg_scale or 4.0 * ("negative_prompt_ids" in prompt)'
)

FAULTS = [
    # The package
    Fault("syntax error", "imports", "SyntaxError", training(None, "def broken(:")),
    Fault(
        "renamed file",
        "package-files",
        TRAINING,
        Edit("training.py", None, "from .vllm_omni_rollout_adapter import *"),
        Edit(TRAINING, None, None),
        Edit(INIT, "from .diffusers_training_adapter import EditModel", ""),
        rollout("from .diffusers_training_adapter import guide", ""),
    ),
    Fault("nothing imported", "registry", "one key", Edit(INIT, "from .", "# from .")),
    Fault("two keys", "registry", "one key", training('"MyEditPipeline"', '"MyEditPipe"')),
    Fault("missing hook", "registry", "set_timesteps", training("def set_timesteps", "def make_timesteps")),
    Fault("one export", "exports", "EditRollout", Edit(INIT, ', "EditRollout"]', "]")),
    Fault(
        "text-to-image base",
        "i2i-base",
        "DiffusionI2IModelBase",
        training("EditModel(DiffusionI2IModelBase)", "EditModel(DiffusionModelBase)"),
    ),
    Fault(
        "appending to the processor",
        "processor-files",
        "second call",
        training(
            "if not config.exists():\n            config.write_text(",
            "with config.open('a') as file:\n            file.write(",
        ),
    ),
    Fault(
        "constructor",
        "loads",
        "TypeError",
        rollout("super().__init__(od_config=od_config,", "super().__init__(config=od_config,"),
    ),
    Fault(
        "no processor config",
        "condition-delivery",
        "processor/config.json",
        training("if not config.exists()", "if False"),
    ),
    Fault(
        "no agent loop",
        "condition-delivery",
        "0 images",
        in_generated(
            "from verl.experimental.agent_loop.agent_loop import _agent_loop_registry as loops\n"
            "[loops.pop(name) for name in list(loops) if __name__ in loops[name]['_target_']]"
        ),
        like="FluxKontextPipeline",
    ),
    # The wire
    Fault(
        "W3 custom_output",
        "rollout-output",
        "custom_output",
        rollout(OUTPUT, "return (lambda media, **_: DiffusionOutput(image))("),
    ),
    Fault(
        "unwrapped post-process", "rollout-output", "raised", rollout("return wrap_rollout_postprocessor(", "return (")
    ),
    Fault(
        "D4 positions appended twice",
        "rollout-output",
        "raised",
        rollout("[grids] * copies", "[grids + grids[1:]] * copies"),
    ),
    Fault(
        "W4 per-token field",
        "rollout-output",
        "cannot be joined",
        rollout(FIELDS, FIELDS[:-1] + ', "ids": run.text[0][1]}'),
    ),
    Fault("reserved key", "reserved-keys", "image_latents", *both('"condition_image_latents"', '"image_latents"')),
    Fault("sp_size from the rollout", "reserved-keys", "sp_size", rollout(FIELDS, FIELDS[:-1] + ', "sp_size": 1}')),
    Fault("shapes without a batch axis", "batch-axis", "img_shapes", rollout(FIELDS, FIELDS[:-1] + "[0]}")),
    Fault(
        "one request layout",
        "request-layouts",
        "not used",
        rollout(
            "ImageGenerationRequest.from_request_payload(prompt).images",
            'prompt.get("multi_modal_data", {}).get("image")',
        ),
    ),
    Fault(
        "U3 decoded ids",
        "token-ids",
        "decodes",
        before(rollout, "ids = torch.tensor([ids]", 'ids = self.tokenizer(self.tokenizer.decode(ids))["input_ids"]'),
    ),
    # Trajectory and schedule
    Fault(
        "last latent missing",
        "trajectory-shape",
        "does not fit",
        rollout("torch.stack(run.latents, dim=1)", "torch.stack(run.latents[:-1], dim=1)"),
    ),
    Fault(
        "half latents",
        "trajectory-shape",
        "fp32",
        rollout("torch.stack(run.latents, dim=1)", "torch.stack(run.latents, dim=1).half()"),
    ),
    Fault(
        "S1 one schedule point more",
        "schedule",
        "stored timesteps",
        rollout("prepare_timesteps(steps,", "prepare_timesteps(steps + 1,"),
    ),
    Fault(
        "S2 sigmas from rounded timesteps",
        "schedule",
        "sigmas",
        training(
            "mu=mu, device=device)",
            "mu=mu, device=device)\n        scheduler.sigmas[:-1] = scheduler.timesteps.round() / 1000",
        ),
    ),
    Fault(
        "mu counts the condition",
        "schedule",
        "sigmas",
        training("            tokens, config.base", "            tokens + 36, config.base"),
        rollout("None, latents.shape[1])", "None, latents.shape[1] + 36)"),
    ),
    Fault(
        "scaled timesteps stored",
        "schedule",
        "stored timesteps",
        rollout("time.expand(len(after))", "time.expand(len(after)) / 1000"),
    ),
    Fault(
        "W2 another trajectory",
        "window-alignment",
        "stored latent",
        rollout("torch.stack(run.latents, dim=1)", "torch.stack(run.latents, dim=1) * 1.01"),
    ),
    Fault(
        "window off by one",
        "window-alignment",
        "stored latent",
        rollout("[after] if run.latents else [state.latents, after]", "[after] if run.latents else [after, after]"),
    ),
    Fault(
        "range ignored",
        "window-alignment",
        "range",
        rollout('settings.get("sde_window_range") or (0, steps - 1)', "0, size"),
    ),
    Fault(
        "S3 nothing to train on",
        "window-edges",
        "no timestep",
        rollout("size < 1 or ", ""),
        before(
            rollout,
            OUTPUT,
            "if not run.times: return rollout_output(media=image.nan_to_num(), prompt_embeddings=text, "
            "trajectory_latents=state.latents[:, None], trajectory_timesteps=torch.zeros(1, 0))",
        ),
    ),
    Fault("S4 default range past the schedule", "window-edges", "raised", rollout("or (0, steps - 1)", "or (0, 1000)")),
    Fault("T2 empty window stacked", "window-edges", "raised", rollout("size < 1 or ", "")),
    # The rollout against the stock pipeline
    Fault(
        "U1 wrong layer",
        "prompt-embeddings",
        "encoder_hidden_states",
        rollout("hidden_states[-1]", "hidden_states[-2]"),
    ),
    Fault(
        "U2 crop too long", "prompt-embeddings", "encoder_hidden_states", rollout("start_idx :]", "start_idx + 1 :]")
    ),
    Fault(
        "D1 image unseen in the negative branch",
        "prompt-embeddings",
        "encoder_hidden_states",
        rollout(
            'self.embed(prompt["negative_prompt_ids"], images,',
            'self.embed(prompt["negative_prompt_ids"], [i.point(lambda _: 0) for i in images],',
        ),
    ),
    Fault(
        "U4 another family's negative",
        "negative-prompt",
        "log-probability",
        rollout(
            'raise ValueError("true_cfg_scale > 1 needs a negative prompt")',
            'prompt["negative_prompt_ids"] = prompt["prompt_token_ids"][:-7] + prompt["prompt_token_ids"][-5:]',
        ),
    ),
    Fault(
        "condition rescaled",
        "condition-latents",
        "hidden_states",
        before(rollout, "grids = ", "run.condition = run.condition * 0.99"),
    ),
    Fault(
        "O1 condition padded",
        "condition-resize",
        "hidden_states",
        before(rollout, "height, width = params", 'prepared["vae_images"][0][..., -4:] *= images[0].width % 32 == 0'),
    ),
    Fault(
        "D2 another timestep embedding inside the model",
        "rollout-parity",
        "other outputs",
        rollout(
            "from_config(self.scheduler.config)",
            "from_config(self.scheduler.config)\n        "
            "self.transformer.time_text_embed.register_forward_hook(lambda *call: call[2] * 1.01)",
        ),
    ),
    Fault("timestep scale on both sides", "rollout-parity", "timestep", *both("/ 1000", "/ 999")),
    Fault(
        "K1 guidance not sent",
        "rollout-parity",
        "guidance",
        on_rollout_calls("{**kwargs, 'guidance': kwargs['guidance'] * 0 + 1}"),
        like="FluxPipeline",
    ),
    Fault(
        "K4 guidance fixed on both sides",
        "rollout-parity",
        "guidance",
        on_rollout_calls("{**kwargs, 'guidance': kwargs['guidance'] * 0 + 3.5}"),
        on_replay_inputs("{**kwargs, 'guidance': kwargs['guidance'] * 0 + 3.5}"),
        like="FluxPipeline",
    ),
    Fault(
        "rollout without CFG",
        "rollout-parity",
        "CFG branch",
        rollout("for embeds, mask in run.text\n", "for embeds, mask in run.text[:1]\n"),
    ),
    Fault(
        "K2 configured scale dropped",
        "noise-free",
        "stock trajectory",
        rollout("guide(*branches, run.scale)", "guide(*branches, 4.0)"),
    ),
    Fault("C3 sign on both sides", "noise-free", "stock trajectory", *both("velocity.float()", "-velocity.float()")),
    Fault(
        "no rescale on both sides", "noise-free", "stock trajectory", training("return guided * ", "return guided  # ")
    ),
    Fault(
        "M5 validation keeps its noise",
        "noise-free",
        "stock trajectory",
        rollout('settings["noise_level"] if', '(settings["noise_level"] or 0.7) if'),
    ),
    Fault("R2 another noise formula", "sde-step", "", rollout('sde_type=settings["sde_type"]', 'sde_type="dance_sde"')),
    Fault(
        "scores of other steps",
        "sde-step",
        "log-probability",
        rollout("torch.stack(run.scores, dim=1)", "torch.stack(run.scores[::-1], dim=1)"),
    ),
    Fault(
        "scaled starting noise", "sde-step", "starting latent", rollout("= latents.float()", "= latents.float() * 0.8")
    ),
    Fault(
        "noise before the window",
        "outside-window",
        "before",
        rollout("if inside else 0.0", "if state.step_index < run.window.stop else 0.0"),
    ),
    Fault(
        "no noise without log-probabilities",
        "unscored-noise",
        "other steps",
        rollout("if inside else 0.0", 'if inside and settings.get("logprobs", True) else 0.0'),
    ),
    Fault(
        "drift after the window",
        "outside-window",
        "after",
        before(rollout, ADVANCE, "after = after if state.step_index < run.window.stop else after * 1.01"),
    ),
    Fault(
        "latents not denormalised", "decoded-output", "decoded", rollout("latents * std + mean", "latents / std + mean")
    ),
    Fault(
        "W5 channels last",
        "decoded-output",
        "decoded",
        rollout(
            "stock.get_qwen_image_edit_plus_post_process_func(od_config)",
            "lambda image: (image[0] / 2 + 0.5).permute(1, 2, 0)",
        ),
    ),
    Fault(
        "W6 pixels times 255",
        "decoded-output",
        "decoded",
        rollout(
            "stock.get_qwen_image_edit_plus_post_process_func(od_config)", "lambda image: (image[0] / 2 + 0.5) * 255"
        ),
    ),
    Fault(
        "prompt cached by image",
        "inputs-matter",
        "first word",
        before(rollout, "ids = torch.tensor([ids]", "ids = vars(self).setdefault(str(images[0].tobytes()), ids)"),
        headline="token-ids",
    ),
    Fault(
        "negative embeddings cached by their ids",
        "request-isolation",
        "another image",
        rollout(
            'self.embed(prompt["negative_prompt_ids"], images, copies)',
            'vars(self).setdefault(str((prompt["negative_prompt_ids"], copies)), '
            'self.embed(prompt["negative_prompt_ids"], images, copies))',
        ),
        or_headline="prompt-embeddings",
    ),
    Fault(
        "condition cached by the prompt",
        "request-isolation",
        "another image",
        before(
            rollout,
            "grids = ",
            'run.condition = vars(self).setdefault(str((prompt["prompt_token_ids"], copies)), run.condition)',
        ),
    ),
    Fault("fixed cut", "long-prompt", "encoder_hidden_states", rollout("start_idx :]", "start_idx : 300]")),
    Fault("cut at the usual limit", "long-prompt", "512", rollout("start_idx :]", "start_idx :][:, :512]")),
    Fault(
        "every image has the first one's grid",
        "condition-count",
        "RuntimeError",
        rollout('*prepared["vae_image_sizes"]]]', '*[prepared["vae_image_sizes"][0]] * len(images)]]'),
    ),
    Fault(
        "training clamps the shift",
        "real-size-schedule",
        "not the rollout's",
        training("            tokens, config.base", "            min(tokens, 4096), config.base"),
    ),
    Fault(
        "both sides clamp the shift",
        "real-size-schedule",
        "not the stock pipeline's",
        training("            tokens, config.base", "            min(tokens, 4096), config.base"),
        rollout("None, latents.shape[1])", "None, min(latents.shape[1], 4096))"),
    ),
    Fault(
        "a history of all requests",
        "memory-growth",
        "behind",
        before(rollout, DRAW, "vars(self).setdefault('history', []).append(run)"),
    ),
    Fault(
        "negative branch replayed without the LoRA",
        "lora-sync",
        "replay runs without",
        training(
            "unguided = cls.forward(module, model_config, negative)",
            "tuned = hasattr(module, 'peft_config'); tuned and module.disable_adapters(); "
            "unguided = cls.forward(module, model_config, negative); tuned and module.enable_adapters()",
        ),
    ),
    Fault(
        "last place never drawn",
        "window-coverage",
        "always",
        rollout("high - size + 1, ()", "max(high - size, low + 1), ()"),
    ),
    Fault(
        "alpha channel kept",
        "condition-delivery",
        "",
        Edit("agent_loop.py", "on_white(Image.open(file))", "Image.open(file)"),
        like="FluxKontextPipeline",
    ),
    Fault(
        "image kept on the class",
        "condition-delivery",
        "same image",
        Edit("agent_loop.py", "self.images", "MyAgentLoop.images"),
        Edit(
            "agent_loop.py",
            "        return await",
            "        await self.loop.run_in_executor(None, len, files)\n        return await",
        ),
        like="FluxKontextPipeline",
    ),
    # The condition in training
    Fault("unclear without an image", "condition-required", "does not say", rollout("if not images:", "if False:")),
    Fault(
        "zeros for a missing condition",
        "condition-required",
        "training accepts",
        training(
            "            return None\n",
            '            return {"image_latents": latents[:, 0] * 0, "img_shapes": [[(1, 6, 6)] * 2], "sp_size": 1}\n',
        ),
    ),
    Fault(
        "training trips over the missing condition",
        "condition-required",
        "micro-batch without a condition fails",
        training("            return None\n", "            return condition.shape\n"),
    ),
    Fault("another key", "condition-keys", "no condition", training('"condition_image_latents"', '"cond_latents"')),
    Fault(
        "condition zeroed",
        "condition-injection",
        "hidden_states",
        training('"image_latents": condition', '"image_latents": condition * 0'),
    ),
    Fault(
        "D3 first row's condition",
        "condition-injection",
        "hidden_states",
        training('"image_latents": condition', '"image_latents": condition[:1].expand_as(condition)'),
    ),
    Fault(
        "micro-batch changed in place",
        "condition-injection",
        "hidden_states",
        training('"image_latents": condition', '"image_latents": condition.clone(), "_": condition.mul_(2)'),
    ),
    Fault(
        "negative branch unconditioned",
        "cfg-condition",
        "one CFG branch",
        before(training, INJECTED, 'negative and negative["hidden_states"][:, negative["_target_seq_len"] :].zero_()'),
    ),
    Fault(
        "O2 grids transposed",
        "position-metadata",
        "img_shapes",
        rollout("(1, h // 16, w // 16) for", "(1, w // 16, h // 16) for"),
    ),
    Fault(
        "grids transposed in training",
        "position-metadata",
        "replay's",
        training('= condition["img_shapes"]', '= [[(f, w, h) for f, h, w in row] for row in condition["img_shapes"]]'),
    ),
    Fault(
        "no crop",
        "condition-crop",
        "not cropped",
        before(training, INJECTED, '[inputs.pop("_target_seq_len") for inputs in (positive, negative) if inputs]'),
    ),
    Fault(
        "crop from the end",
        "condition-crop",
        "condition tokens",
        hook(
            "forward(cls, module, config, inputs)",
            'inputs = dict(inputs); count = inputs.pop("_target_seq_len"); return module(**inputs)[0][:, -count:]',
        ),
    ),
    # Replay
    Fault(
        "C4 engine-only argument",
        "replay-runs",
        "TypeError",
        training('"return_dict": False', '"return_dict": False, "rope": None'),
    ),
    Fault("N4 scalar maths on a batch", "replay-runs", "raised", before(training, RESULT, "float(std)")),
    Fault("NaN score", "replay-runs", "NaN", training(RESULT, RESULT.replace("log_prob", "log_prob * float('nan')"))),
    Fault(
        "C1 text positions follow the padding",
        "replay-parity",
        "other outputs",
        before(
            training,
            "positive = {**shared",
            "embeds, mask = torch.cat([embeds[:, :2] * 0, embeds], 1), torch.cat([mask[:, :2] * False, mask], 1)",
        ),
    ),
    Fault(
        "C2 one minus sigma",
        "replay-parity",
        "timestep",
        training("timesteps[:, step] / 1000", "1 - timesteps[:, step] / 1000"),
    ),
    Fault("sign in training", "replay-parity", "log-probability", training("velocity.float()", "-velocity.float()")),
    Fault(
        "B2 mask dropped",
        "replay-parity",
        "encoder_hidden_states",
        training('"encoder_hidden_states_mask": mask', '"encoder_hidden_states_mask": None'),
    ),
    Fault(
        "B3 negative padding unmasked",
        "replay-parity",
        "encoder_hidden_states",
        training('mask": negative_mask', 'mask": torch.ones_like(negative_mask)'),
    ),
    Fault(
        "W1 embeddings cropped",
        "replay-parity",
        "encoder_hidden_states",
        rollout(
            'embeds": embeds, f"{prefix}prompt_embeds_mask": mask',
            'embeds": embeds[:, :32], f"{prefix}prompt_embeds_mask": mask[:, :32]',
        ),
    ),
    Fault(
        "N2 another std at sigma 1",
        "replay-parity",
        "log-probability",
        training(
            "=model_config.algo.noise_level",
            '=model_config.algo.noise_level * (1.1 if batch["all_timesteps"][0, step] == 1000 else 1)',
        ),
    ),
    Fault(
        "G4 rotary table lost",
        "replay-parity",
        "other outputs",
        built_module("module.pos_embed.pos_freqs = module.pos_embed.pos_freqs.flip(0)"),
    ),
    Fault(
        "N1 one std for every type",
        "replay-transition",
        "standard deviation",
        training(RESULT, RESULT.replace("std,", "std * 0 + model_config.algo.noise_level,")),
    ),
    Fault(
        "N3 std includes the step size",
        "replay-transition",
        "standard deviation",
        training(RESULT, RESULT.replace("std,", "std * sqrt_dt[:, None, None],")),
    ),
    # Batches and ranks
    Fault(
        "longest prompt taken to come last",
        "batch-independence",
        "batch mates",
        before(
            training,
            "positive = {**shared",
            "mask = mask & (mask[-1] if len(mask) == 3 and mask[0].sum() > mask[-1].sum() else mask)",
        ),
        headline="replay-parity",
    ),
    Fault(
        "mask dropped when lengths are equal",
        "sp-padding",
        "padding",
        training(
            '"encoder_hidden_states_mask": mask',
            '"encoder_hidden_states_mask": mask | (torch.arange(mask.shape[1]) >= mask.sum(1).max())',
        ),
    ),
    Fault("no alignment check", "sp-alignment", "accepts", training('if tokens % condition["sp_size"]:', "if False:")),
    Fault("only the target aligned", "sp-alignment", "", training(INJECTED, 'tokens = positive["_target_seq_len"]')),
    Fault("mask not split over ranks", "sequence-parallel", "2 ranks", training('__ < "0.40"', '__ >= "0.40"')),
    # Settings
    Fault(
        "O3 size follows the source",
        "output-size",
        "requested size",
        before(rollout, "height, width = params", "params.width, params.height = images[0].size"),
    ),
    Fault(
        "O4 small sizes scaled up",
        "output-size",
        "requested size",
        before(
            rollout,
            "height, width = params",
            "params.height, params.width = max(params.height, 64), max(params.width, 64)",
        ),
    ),
    Fault(
        "O5 size rounded on one side", "sizes", "sigmas", training("height // 16) * (", "height / 16).__ceil__() * (")
    ),
    Fault(
        "further images dropped",
        "condition-count",
        "",
        before(rollout, "height, width = params", 'del prepared["vae_images"][1:], prepared["vae_image_sizes"][1:]'),
    ),
    Fault("K3 zero taken for unset", "knobs", "", ZERO_TAKEN_FOR_UNSET),
    Fault("zero taken for unset, behind a refused size", "knobs", "", ZERO_TAKEN_FOR_UNSET, refusing(OFF_COARSE_GRID)),
    Fault(
        "CFG trips over the missing embeddings",
        "cfg-inputs",
        "does not say so",
        training('raise ValueError("true_cfg_scale > 1 needs negative embeddings")', "negative_embeds.shape"),
    ),
    Fault(
        "K5 CFG skipped in silence",
        "cfg-inputs",
        "ignores",
        training('raise ValueError("true_cfg_scale > 1 needs negative embeddings")', "return positive, None"),
    ),
    # Refusals
    Fault("an assert for a size", "rollout-output", "AssertionError", refusing(OBLONG, 'assert False, "not square"')),
    Fault(
        "a crash passed on as a RuntimeError",
        "rollout-output",
        "RuntimeError",
        refusing(OBLONG, 'raise RuntimeError("the rollout failed: shapes differ")'),
    ),
    Fault(
        "a crash wrapped in a ValueError",
        "rollout-output",
        "ValueError",
        refusing(
            OBLONG,
            "try: torch.ones(params.height) + torch.ones(params.width)\n"
            "            except Exception as error: raise ValueError(f'the rollout failed: {error}')",
        ),
    ),
    Fault("everything refused", "rollout-output", "refuses every", refusing("True")),
    Fault(
        "every size but one refused",
        "recipe-settings",
        "height 512",
        refusing("(params.height, params.width) != (96, 96)"),
    ),
    Fault("the recipe's CFG refused", "recipe-settings", "true_cfg_scale 4", refusing("run.scale == 4")),
    Fault(
        "the recipe's size refused in training",
        "recipe-settings",
        "refuses",
        before(training, "shared = ", "if latents.shape[2] == 1024: raise ValueError('too many tokens')"),
    ),
    Fault(
        "the recipe's length refused",
        "recipe-settings",
        "num_frames 81",
        recipe("num_frames = 81"),
        before(rollout, "if params.generator is None:", "if params.num_frames > 49: raise ValueError('too long')"),
        like=WAN,
    ),
    # What a twin, or our own engine, would hide
    Fault(
        "the encoder's pixel area used for the VAE",
        "pixel-areas",
        "hidden_states",
        rollout(None, "VAE_IMAGE_SIZE = 384 * 384"),
        before(
            rollout,
            "height, width = params",
            "sizes = [stock.calculate_dimensions(VAE_IMAGE_SIZE, each.width / each.height) for each in images]\n"
            '        prepared["vae_image_sizes"] = sizes\n'
            '        prepared["vae_images"] = [self.image_processor.preprocess(each, h, w).unsqueeze(2) '
            "for each, (w, h) in zip(images, sizes)]",
        ),
    ),
    Fault(
        "the VAE's pixel area used for the encoder",
        "pixel-areas",
        "encoder_hidden_states",
        in_generated(
            "from vllm_omni.diffusion.models.qwen_image import pipeline_qwen_image_edit_plus as port\n"
            "port.CONDITION_IMAGE_SIZE = 256 * 256"
        ),
        like="QwenImageEditPlusPipeline",
    ),
    Fault(
        "no shift for a multistep checkpoint",
        "schedule",
        "sigmas",
        *both('shift=config["flow_shift"]', "shift=1"),
        like=WAN,
    ),
    Fault(
        "positions cast to bf16",
        "position-metadata",
        "img_ids",
        on_replay_inputs("{**kwargs, 'img_ids': kwargs['img_ids'].bfloat16()}"),
        like="LongCatImagePipeline",
    ),
    Fault(
        "rotary frequencies cast with the encoder",
        "bf16-buffers",
        "inv_freq",
        before(rollout, "self.scheduler = ", "self.text_encoder.to(od_config.dtype)"),
    ),
    Fault(
        "a port that crops the prompt elsewhere",
        "engine-parity",
        "encoder_hidden_states",
        *on_own_port("self.prompt_template_encode_start_idx += 1"),
        like=QWEN,
    ),
    # The engine's switches and tables
    Fault(
        "one placeholder for every prompt",
        "prompt-cache",
        "another prompt",
        rollout('{"prompt": placeholder(ids)}', '{"prompt": "promptplaceholder"}'),
        like=QWEN,
    ),
    Fault(
        "one placeholder for every negative prompt",
        "prompt-cache",
        "another negative",
        rollout("placeholder(negative)", '"negativeplaceholder"'),
        like="StableDiffusion3Pipeline",
    ),
    Fault(
        "the port's steps left open",
        "inherited-steps",
        "port's own steps",
        rollout("if od_config.step_execution or od_config.streaming_output:", "if False:"),
        like=QWEN,
    ),
    Fault("TeaCache allowed", "skipped-steps", "tea_cache", NO_CACHE_REFUSAL, like=QWEN),
    Fault("cache-dit allowed", "skipped-steps", "cache_dit", NO_CACHE_REFUSAL, like=WAN),
    Fault("one expert replays both", "two-experts", "replay's mean", NO_EXPERT_REFUSAL, like=WAN),
    Fault(
        "one expert takes every step",
        "two-experts",
        "with two experts",
        NO_EXPERT_REFUSAL,
        before(rollout, "if params.generator is None:", "self.transformer_2 = None"),
        like=WAN,
    ),
    Fault(
        "the engine's own name registered",
        "other-algorithms",
        "replaces QwenImageEditPlusPipeline",
        *both('"MyEditPipeline"', '"QwenImageEditPlusPipeline"'),
    ),
    Fault(
        "the engine's post-processor replaced",
        "other-algorithms",
        "post-processing",
        rollout(f"wrap_rollout_postprocessor({STOCK_POST_PROCESS}", "wrap_rollout_postprocessor(shipped"),
        rollout(None, f"shipped, {STOCK_POST_PROCESS} = {STOCK_POST_PROCESS}, lambda config: lambda x: x / 2 + 0.5"),
    ),
    # Seeds
    Fault("E1 global step noise", "seed-repeats", "same seed", rollout("generator=state.sampling.generator,", "")),
    Fault("global window", "seed-repeats", "same seed", rollout("generator=first, ", "")),
    Fault(
        "E4 list falls back to the system",
        "seed-list",
        "list",
        rollout(
            "generator=state.sampling.generator,",
            "generator=None if isinstance(state.sampling.generator, list) else state.sampling.generator,",
        ),
    ),
    Fault(
        "E2 neighbours share a seed",
        "seed-diversity",
        "same noise",
        before(
            rollout,
            "height, width = params",
            "isinstance(params.generator, list) or params.generator.manual_seed(params.seed // 2)",
        ),
    ),
    Fault(
        "E3 step noise reseeded",
        "seed-diversity",
        "same noise",
        rollout(
            "generator=state.sampling.generator,", "generator=torch.Generator().manual_seed(9 + state.step_index),"
        ),
    ),
    Fault("E5 a window for each request", "group-window", "different windows", *both('"flow_grpo"', '"mix_grpo"')),
    Fault("a window for each request, against the recipe", "group-window", "different", recipe("sde_window_seed = 4")),
    Fault(
        "a window for each request, in a generated package",
        "group-window",
        "different",
        rollout("random.Random(seed)", "random.Random(params_seed)"),
        before(rollout, "self.window = ", "globals()['params_seed'] = params.seed"),
        like=QWEN,
    ),
    # Modes
    Fault(
        "the warm-up's size refused",
        "warm-up",
        "warm-up",
        refusing("params.height > 384"),
        recipe("resolution = 256"),
    ),
    Fault("M4 warm-up", "warm-up", "warm-up", rollout('if "prompt_token_ids" not in prompt:', "if False:")),
    Fault(
        "B1 masks repeated otherwise",
        "packed-requests",
        "two outputs",
        before(rollout, "prepared = ", "run.text[0][1][1:, -2:] = 0"),
    ),
    Fault(
        "B4 one window for a pack",
        "packed-requests",
        "pack",
        rollout(
            "        for _ in states[0].timesteps:",
            (
                '        for state in states:\n            state.extra["run"].window = states[0].extra["run"].window\n'
                "        for _ in states[0].timesteps:"
            ),
        ),
    ),
    Fault(
        "T1 step-wise latents rounded",
        "step-execution",
        "rounded",
        before(rollout, KEEP, f"after = after.to(self.od_config.dtype).float() if {STEPWISE} else after"),
    ),
    Fault(
        "M1 step-wise returns no trajectory",
        "step-execution",
        "all_latents",
        before(rollout, OUTPUT, f"if {STEPWISE}: return DiffusionOutput(image)"),
    ),
    Fault(
        "M2 new request in another dtype",
        "step-execution",
        "raised",
        rollout("= latents.float()", f"= latents if {STEPWISE} else latents.float()"),
    ),
    Fault(
        "M3 window placed in forward",
        "step-execution",
        "another result",
        rollout(DRAW, f"{DRAW}\n        run.window = range(2) if {STEPWISE} else run.window"),
    ),
    Fault(
        "R1 scored in fp32, kept in bf16",
        "bf16",
        "rounded",
        before(rollout, KEEP, "after = after.to(self.od_config.dtype).float()"),
    ),
    Fault(
        "stepped from a rounded latent",
        "bf16",
        "scored",
        rollout("            state.latents,\n", "            state.latents.to(self.od_config.dtype),\n"),
    ),
    Fault(
        "timestep rounded first",
        "bf16",
        "timestep",
        rollout("expand(len(hidden)) / 1000", "expand(len(hidden)).to(hidden.dtype) / 1000"),
    ),
    Fault(
        "C5 positions rounded by FSDP",
        "bf16",
        "ids",
        on_replay_inputs("{**kwargs, 'img_ids': kwargs['img_ids'].float()}"),
        like="LongCatImagePipeline",
    ),
    # Learning
    Fault("G1 mean detached", "gradients", "mean", training(RESULT, RESULT.replace("mean", "mean.detach()"))),
    Fault(
        "negative branch detached",
        "gradients",
        "slope",
        training("guide(velocity, unguided,", "guide(velocity, unguided.detach(),"),
    ),
    Fault(
        "a layer is set up for the forward pass alone",
        "gradients",
        "slope",
        before(training, "velocity = cls.forward(module", f"{QUERY_NORM}.eps = 1e-6"),
        before(training, RESULT, f"{QUERY_NORM}.eps = 100.0"),
    ),
    Fault(
        "G2 LoRA frozen",
        "gradients",
        "no gradient",
        hook("configure_train_mode(cls, module)", "module.transformer_blocks[0].requires_grad_(False)"),
    ),
    Fault(
        "G3 weights cached once training starts",
        "gradients",
        "slope",
        hook(
            "configure_train_mode(cls, module)",
            "seen = []; module.proj_out.register_forward_hook("
            "lambda _, __, out: seen.append(out) if module.training else seen.append(seen.pop(0)) or seen[-1])",
        ),
    ),
    Fault("Y1 names match no layer", "lora-sync", "to_out.0", rollout(RENAME, "name")),
    Fault(
        "Y2 alpha lost",
        "lora-sync",
        "does not reach",
        rollout("tensors.items()}, config", 'tensors.items()}, {**config, "lora_alpha": config["r"]}'),
    ),
    Fault(
        "Y3 fused rows in another order",
        "lora-sync",
        "to_k",
        rollout(RENAME, RENAME + '.replace("to_k", "to_x").replace("to_v", "to_k").replace("to_x", "to_v")'),
    ),
    Fault(
        "first update kept",
        "lora-sync",
        "does not reach",
        rollout(
            "in tensors.items()}",
            'in vars(self).setdefault("first", {k: v.clone() for k, v in tensors.items()}).items()}',
        ),
    ),
    Fault(
        "G5 LoRA cannot be switched off",
        "lora-sync",
        "switched off",
        built_module("module.disable_adapters = lambda: None"),
    ),
]
