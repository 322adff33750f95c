"""Broken UniRL packages, each one defect away from a sound one."""

from tests.corpus.edits import Edit
from tests.corpus.unirl_packages import IMAGE, LANGUAGE

SD3, VIDEO = "StableDiffusion3Pipeline", "hunyuan_video15"


class Fault:
    def __init__(self, name, contract, says, *edits, base=IMAGE, headline=None):
        self.headline = headline or contract
        self.name, self.contract, self.says, self.edits, self.base = name, contract, says, edits, base


def edit_of(file):
    return lambda old, new: Edit(file, old, new)


bundle, conditions, stage, ar, pipeline, stock = (
    edit_of(f"{name}.py") for name in ("bundle", "conditions", "diffusion", "ar", "pipeline", "stock")
)
recipe, ar_recipe = (edit_of(f"../examples/{kind}/my/my_trainside.yaml") for kind in ("diffusion", "ar"))
readme = edit_of("README.md")


def before(edit, line, inserted):
    return edit(line, "\n        ".join([*inserted.splitlines(), line]))


def after_loading(code):
    return before(bundle, "bundle = cls(", code)


# A tensor that the checkpoint does not hold, inside a block, which has to start at zero.
NEW_GATE = "transformer.transformer_blocks[0].gate = torch.nn.Parameter(torch.zeros(2, device=transformer.device))"
DEFERRED = """from unirl.models.types.post_materialize import canonical_param_name, defer_after_materialize
def zero(model):
    for name, weight in model.named_parameters():
        if %s == "transformer_blocks.0.gate":
            weight.data.zero_()
defer_after_materialize(transformer, zero)"""
SOUND_DEFERRED_WRITE = after_loading(f"{NEW_GATE}\n{DEFERRED % 'canonical_param_name(name)'}")

MESSAGES = "build_text_messages(turns, self.system_instruction)"

FAULTS = [
    Fault(
        "the bundle injects a LoRA",
        "pure-bundle",
        "injects an adapter",
        after_loading('import peft\ntransformer.add_adapter(peft.LoraConfig(target_modules=["to_q"]))'),
    ),
    Fault(
        "the bundle wraps forward in autocast",
        "pure-bundle",
        "autocast",
        after_loading('transformer.forward = torch.autocast("cpu", enabled=False)(transformer.forward)'),
    ),
    Fault(
        "the bundle syncs weights",
        "pure-bundle",
        "sync_weights",
        bundle("    @classmethod", "    def sync_weights(self):\n        pass\n\n    @classmethod"),
    ),
    Fault(
        "no predict_noise_at_step", "stage-protocol", "predict_noise_at_step", stage("predict_noise_at_step", "guess")
    ),
    Fault("no trainable_module", "stage-protocol", "trainable_module", ar("def trainable_", "def _"), base=LANGUAGE),
    Fault(
        "the pipeline loads its own bundle",
        "shared-module",
        "not the bundle that was injected",
        before(
            pipeline,
            "self.bundle = bundle",
            'bundle = MyBundle.from_config(MyPipelineConfig(bundle.pretrained_path, "fp32"))',
        ),
    ),
    Fault(
        "the stage runs a copy",
        "shared-module",
        "holds a copy",
        before(stage, "self.model = model", "import copy\nself.net = copy.deepcopy(model.transformer)"),
        stage("output = self.model.transformer(", "output = self.net("),
    ),
    Fault("an unfrozen encoder", "frozen-parts", "not frozen", bundle(".requires_grad_(False)", "")),
    Fault(
        "a schedule of its own when none is pinned",
        "sigmas-required",
        "`sigmas` is None",
        pipeline('raise ValueError("sampling_params.sigmas', 'params.sigmas = torch.linspace(1, 0, 5)  # ("'),
    ),
    Fault(
        "missing sigmas are tripped over",
        "sigmas-required",
        "only trips later",
        pipeline("if params.sigmas is None:", "if False:"),
    ),
    Fault(
        "the recipe's size refused",
        "recipe-settings",
        "height 512",
        pipeline("if height % TOKEN_PIXELS or", "if height > 256 or height % TOKEN_PIXELS or"),
    ),
    Fault(
        "the encoder's pixel area used for the VAE",
        "pixel-areas",
        "hidden_states",
        Edit("vae.py", "_VAE_IMAGE_AREA = 1024 * 1024", "_VAE_IMAGE_AREA = 384 * 384"),
        base="qwen_image_edit_plus",
    ),
    Fault(
        "rotary frequencies cast with the encoder",
        "bf16-buffers",
        "inv_freq",
        bundle("component.to(device)", "component.to(device, dtype)"),
    ),
    Fault("any number of sigmas", "sigmas-required", "more sigmas", stage("len(schedule) != steps + 1", "False")),
    Fault(
        "sigmas shifted again",
        "sigmas-verbatim",
        "other sigmas than were pinned",
        stage("schedule = schedule.to(device)", "schedule = 3 * schedule / (1 + 2 * schedule)"),
    ),
    Fault(
        "sigmas stored but not followed",
        "sigmas-verbatim",
        "a schedule of its own",
        before(
            pipeline,
            "segment = self.diffusion.diffuse(",
            "own = MyPipeline.build_schedule_policy(self).compute_sigma(\n"
            "    num_inference_steps=params.num_inference_steps, height=params.height, width=params.width)",
        ),
        pipeline("schedule=params.sigmas", "schedule=own"),
        before(pipeline, "outputs = {", "segment.sigmas = params.sigmas"),
    ),
    Fault(
        "UniRL's default policy",
        "schedule-policy",
        "Hub id",
        pipeline("    def build_schedule_policy(", "    shift = 3.0\n\n    def unused("),
    ),
    Fault("another mu", "schedule-policy", "not shifted as in diffusers", pipeline("mu=mu", "mu=mu + 0.1")),
    Fault(
        "height and width swapped",
        "latent-shape",
        "swaps",
        pipeline("height, width = sampling_spec", "width, height = sampling_spec"),
        base=SD3,
    ),
    Fault(
        "other channels", "latent-shape", "not what `generate` uses", pipeline("return (16,", "return (4,"), base="sd3"
    ),
    Fault("no latent_shape", "latent-shape", "has no", pipeline("def latent_shape", "def shape"), base="sd3"),
    Fault(
        "latent_shape opts out",
        "latent-shape",
        "NotImplementedError",
        pipeline("return (16,", "raise NotImplementedError  # (16,"),
        base="sd3",
    ),
    Fault("x_T drawn by the pipeline", "initial-noise", "trainer's noise", pipeline("if noise is None:", "if True:")),
    Fault(
        "the global generator is reseeded",
        "sibling-noise",
        "every batch",
        before(stage, "self.strategy.init_schedule(", "torch.manual_seed(0)"),
    ),
    Fault(
        "one seed for every row",
        "sibling-noise",
        "same step noise",
        stage("eta=eta,", "eta=eta, generator=[torch.Generator().manual_seed(index) for _ in sample],"),
        headline="seed-diversity",
    ),
    Fault(
        "the last latent is not stored", "segment-complete", "lacks a latent", stage("steps), steps})", "steps), 0})")
    ),
    Fault(
        "prompts tiled ABAB",
        "generate-frontier",
        "another row's prompt",
        pipeline(
            "for text in inputs[0].texts]",
            "for text in dict.fromkeys(inputs[0].texts)]\n        rows *= len(inputs[0]) // len(rows)",
        ),
    ),
    Fault(
        "the request is changed",
        "generate-frontier",
        "earlier Part",
        before(
            pipeline,
            "return sample.with_filled_frontier(",
            'sample.parts[0].primitives["text"] = Texts(texts=["", ""])',
        ),
    ),
    Fault(
        "the negative is dropped",
        "conditions-round-trip",
        "negative",
        conditions('{"negative": self.negative}', "{}"),
    ),
    Fault(
        "any slot is taken",
        "condition-slots",
        "accepts a string",
        conditions("not isinstance(slot, Branch)", "False"),
    ),
    Fault(
        "a per-row field is shared",
        "slice-and-join",
        "do not slice",
        conditions("negative: Branch | None = concat_field(default=None)", "negative: Branch | None = None"),
    ),
    Fault(
        "other whitespace in the template",
        "prompt-template",
        "whitespace",
        Edit("text_embed.py", "PROMPT_TEMPLATE.format(", 'PROMPT_TEMPLATE.replace("\\n", " ").format('),
        base="qwen_image",
    ),
    Fault(
        "indentation collapsed",
        "template-constants",
        "whitespace",
        Edit("text_embed.py", "        1. The main", "1. The main"),
        base=VIDEO,
    ),
    Fault(
        "another crop", "template-constants", "expected 108, got 107", Edit("config.py", "= 108", "= 107"), base=VIDEO
    ),
    Fault(
        "another empty negative", "empty-negative", "model's own ''", pipeline('PROMPT = ""', 'PROMPT = " "'), base=SD3
    ),
    Fault("no means", "replay-means", "no `prev_sample_means`", stage("torch.stack(means, dim=1)", "None")),
    Fault(
        "steps in stored order", "step-indices", "[3, 1]", stage("for index in steps:", "for index in sorted(steps):")
    ),
    Fault(
        "replay reads the request's SDE steps",
        "step-indices",
        "TypeError",
        stage("recorded if step_indices is None", "list(params.sde_indices) if step_indices is None"),
        headline="replay-means",
    ),
    Fault("any step is scored", "step-indices", "not an SDE step", stage("not set(steps) <= set(recorded)", "False")),
    Fault(
        "predict_noise_at_step skips CFG",
        "predict-noise",
        "does not agree with replay",
        stage("predict_noise_at_step(", "_guided("),
        stage(
            "    def trainable_module(",
            "    def predict_noise_at_step(self, conditions, *, sample, sigma, params):\n"
            "        return self._predict(conditions.positive, sample, sigma.expand(len(sample)))\n\n"
            "    def trainable_module(",
        ),
    ),
    Fault(
        "scored in fp32, then rounded",
        "trajectory-precision",
        "in bf16",
        stage("eta, trajectory[-1])", "eta, trajectory[-1].float())"),
    ),
    Fault(
        "conditions tiled row by row",
        "batched-replay",
        "not serial replay",
        stage("t.repeat(repeats, *([1] * (t.dim() - 1)))", "t.repeat_interleave(repeats, 0)"),
        base="sd3",
    ),
    Fault(
        "replay without gradients",
        "weight-updates",
        "no gradient",
        ar("    def replay(", "    @torch.no_grad()\n    def replay("),
        base=LANGUAGE,
    ),
    Fault("a new tensor zeroed on meta", "meta-init", "gate", after_loading(NEW_GATE)),
    Fault(
        "buffers lost on meta",
        "meta-init",
        "inv_freq",
        bundle("_meta_init_state = state", "_state = state"),
        base=LANGUAGE,
    ),
    Fault("raw names", "canonical-names", "gate", after_loading(f"{NEW_GATE}\n{DEFERRED % 'name'}")),
    Fault(
        "replay ignores the temperature",
        "ar-replay-parity",
        "1.3",
        ar("[: len(response)], temperature)", "[: len(response)], 1)"),
        base=LANGUAGE,
    ),
    Fault(
        "scored after top-k",
        "ar-replay-parity",
        "top_k",
        before(
            ar,
            "    ids, cache = _sample(",
            "    if sampling_params.top_k:\n"
            "        distribution = TopKLogitsWarper(3)(None, distribution).log_softmax(-1)",
        ),
        base=LANGUAGE,
    ),
    Fault(
        "both sides attend to padding",
        "ar-reference",
        "stock model",
        ar("attention_mask=mask,", "attention_mask=mask * 0 + 1,"),
        base=LANGUAGE,
    ),
    Fault(
        "no row stops",
        "stop-tokens",
        "end token",
        ar("running &= ~torch.isin(ids[:, 0], stop_ids)", "pass"),
        base=LANGUAGE,
    ),
    Fault(
        "one row stops all",
        "stop-tokens",
        "other rows",
        ar("_any_on_any_rank(running):", "running.all():"),
        base=LANGUAGE,
    ),
    Fault(
        "the default is always prepended",
        "system-rule",
        "wrong system message",
        pipeline(MESSAGES, "build_text_messages(turns)"),
        before(
            pipeline,
            "    ids = self.bundle",
            '    messages = [{"role": "system", "content": self.system_instruction}]'
            " * bool(self.system_instruction) + messages",
        ),
        base=LANGUAGE,
    ),
    Fault(
        "turns of one role overwrite each other",
        "conversation-order",
        "dropped",
        pipeline(
            MESSAGES, "build_text_messages(list({turn.role: turn for turn in turns}.values()), self.system_instruction)"
        ),
        base=LANGUAGE,
    ),
    Fault(
        "the recipe calls from_config",
        "recipe",
        "from_config",
        recipe(".pipeline.MyPipeline", ".pipeline.MyPipeline.from_config"),
    ),
    Fault("a misspelt target", "recipe", "MyBundel", recipe("MyBundle", "MyBundel")),
    Fault("an unknown key", "recipe", "shift", recipe("trajectory_precision: fp32", "shift: 3.0")),
    Fault(
        "another model's blocks",
        "recipe",
        "has no JointTransformerBlock",
        recipe("QwenImageTransformerBlock", "JointTransformerBlock"),
    ),
    Fault("a LoRA target that is not there", "recipe", "q_proj", recipe('"to_q"', '"q_proj"')),
    Fault(
        "a LoRA pattern that matches nothing", "recipe", "attn1", recipe("target_modules: ", "target_modules: attn1 # ")
    ),
    Fault("a LoRA under another prefix", "recipe", "decoder", recipe("rank: 32", "module_prefix: decoder")),
    Fault(
        "one block name and no list",
        "recipe",
        "letter by letter",
        recipe('["QwenImageTransformerBlock"]', "QwenImageTransformerBlock"),
    ),
    Fault("a required key is missing", "recipe", "max_grad_norm", recipe("max_grad_norm: 1.0", "")),
    Fault("the backend wraps another part", "recipe", "`stock`", recipe("attr: transformer", "attr: stock")),
    Fault(
        "the conditions are left untyped",
        "recipe",
        "conditions_cls",
        recipe("  conditions_cls:\n    _target_: hydra.utils.get_class\n    path:", "  #"),
    ),
    Fault("the engine's default stage", "recipe", "stage_attrs", ar_recipe("stage_attrs: [ar]", ""), base=LANGUAGE),
    Fault("replay has other params", "recipe", "eta", recipe("params: ${sampling}", "params: {eta: 0.3}")),
    Fault(
        "replay at another temperature",
        "recipe",
        "replays at 0.7",
        ar_recipe("sampling_temperature: ${sampling.temperature}", ""),
        base=LANGUAGE,
    ),
    Fault("a row without a recipe", "support-matrix", "does not exist", recipe(None, None)),
    Fault("a row without a package", "support-matrix", "no package", readme("](./)", "](../gone/)")),
    Fault(
        "an engine without a recipe",
        "support-matrix",
        "engine sglang",
        readme("| trainside |", "| trainside, sglang |"),
    ),
    Fault("an entrypoint without a recipe", "support-matrix", "train_ar", readme("`train_diffusion`", "`train_ar`")),
    Fault("a missing tag", "support-matrix", "lacks the tag LoRA-only", readme("; LoRA-only", "")),
]
