"""Sound packages that look unusual. None of them may raise an alarm."""

from tests.corpus.edits import INIT, Edit, both, rollout, training
from tests.corpus.faults import (
    DRAW,
    FIELDS,
    INJECTED,
    OFF_COARSE_GRID,
    QWEN,
    STOCK_POST_PROCESS,
    WAN,
    before,
    hook,
    in_generated,
    on_own_port,
    on_replay_inputs,
    recipe,
    refusing,
)

GENERATED = "QwenImageEditPlusPipeline"

BATCHED_CFG = """        if negative is None:
            velocity = cls.forward(module, model_config, positive)
        else:
            width = max(each["encoder_hidden_states"].shape[1] for each in (positive, negative))

            def joined(name, *feature_padding):
                rows = [each[name] for each in (negative, positive)]
                return torch.cat([torch.nn.functional.pad(x, (*feature_padding, 0, width - x.shape[1])) for x in rows])

            doubled = {name: torch.cat([positive[name]] * 2) for name in ("hidden_states", "timestep")}
            doubled["encoder_hidden_states"] = joined("encoder_hidden_states", 0, 0)
            doubled["encoder_hidden_states_mask"] = joined("encoder_hidden_states_mask")
            doubled["img_shapes"] = positive["img_shapes"] * 2
            unguided, velocity = cls.forward(module, model_config, positive | doubled).chunk(2)
"""
SEPARATE_CFG = """        velocity = cls.forward(module, model_config, positive)
        if negative is not None:
            unguided = cls.forward(module, model_config, negative)
"""
ROW_BY_ROW = """count = inputs["_target_seq_len"]
        names = ("hidden_states", "encoder_hidden_states", "encoder_hidden_states_mask", "timestep", "img_shapes")
        rows = [{name: inputs[name][i : i + 1] for name in names} for i in range(len(inputs["timestep"]))]
        return torch.cat([module(row.pop("hidden_states"), **row).sample[:, :count] for row in rows])"""

CROSS_ATTENTION_PIPELINE = '''
"""An edit model that reads its condition by attention, as tokens in front of the text."""
import torch
from diffusers import QwenImageEditPlusPipeline


def attend_to(condition, call):
    text, mask = call["encoder_hidden_states"], call.get("encoder_hidden_states_mask")
    tokens = condition[..., : text.shape[-1]].to(text.dtype)
    mask = mask if mask is None else torch.cat([mask.new_ones(tokens.shape[:2]), mask], dim=1)
    return {**call, "encoder_hidden_states": torch.cat([tokens, text], dim=1), "encoder_hidden_states_mask": mask}


def move_condition(_, args, call):
    grid = call["img_shapes"][0][0]
    target, condition = call["hidden_states"].tensor_split([grid[1] * grid[2]], dim=1)
    call = attend_to(condition, {**call, "hidden_states": target, "img_shapes": [[grid]] * len(target)})
    return args, call | ({"txt_seq_lens": [call["encoder_hidden_states"].shape[1]]} if "txt_seq_lens" in call else {})


class AttendingPipeline(QwenImageEditPlusPipeline):
    @classmethod
    def from_pretrained(cls, *args, **options):
        pipeline = super().from_pretrained(*args, **options)
        pipeline.transformer.register_forward_pre_hook(move_condition, with_kwargs=True)
        return pipeline
'''
CROSS_ATTENTION = [
    Edit("../attending.py", None, CROSS_ATTENTION_PIPELINE),
    Edit(
        "../pyproject.toml", None, '[tool.adapterkit.packages.my_flow_grpo]\npipeline = "attending:AttendingPipeline"'
    ),
    before(
        rollout, "self.scheduler = ", "self.transformer.register_forward_pre_hook(move_condition, with_kwargs=True)"
    ),
    rollout("import torch\n", "import torch\nfrom attending import move_condition\n"),
    training("import torch\n", "import torch\nfrom attending import attend_to\n"),
    training(
        "positive, negative = super().inject_condition(positive, negative, condition)",
        'positive, negative = (each and attend_to(condition["image_latents"], each) for each in (positive, negative))',
    ),
    training(INJECTED, 'tokens = positive["hidden_states"].shape[1] | positive["encoder_hidden_states"].shape[1] % 2'),
    training('= condition["img_shapes"]', '= [row[:1] for row in condition["img_shapes"]]'),
]

VARIATIONS = {
    "its own loop": ([], None),
    "other names": (
        [
            *both("guide", "combine"),
            *both('"condition_image_latents"', '"source_latents"'),
            rollout("EditRollout", "Sampler"),
            Edit(INIT, "EditRollout", "Sampler"),
        ],
        None,
    ),
    "extra fields": (
        [rollout(FIELDS, FIELDS[:-1] + ', "note": "x", "pair": (1, 2), "sigmas": state.timesteps}')],
        None,
    ),
    "CFG in one batched call": ([training(SEPARATE_CFG, BATCHED_CFG)], None),
    "one sample at a time": ([hook("forward(cls, module, config, inputs)", ROW_BY_ROW)], None),
    "a negative branch even without CFG": (
        [
            rollout("if run.scale > 1:", 'if run.scale > 1 or "negative_prompt_ids" in prompt:'),
            rollout("if len(branches) == 2 else", "if run.scale > 1 else"),
        ],
        None,
    ),
    "the window drawn first": (
        [
            rollout("        run.window = draw_window(settings, steps, params.generator)\n", ""),
            before(rollout, "prepared = ", "run.window = draw_window(settings, steps, params.generator)"),
        ],
        None,
    ),
    "scores without their constant": (
        [
            rollout(
                "            sde_type=settings",
                "            include_logprob_normalizer=False,\n            sde_type=settings",
            ),
            training("return_sqrt_dt=True,", "return_sqrt_dt=True, include_logprob_normalizer=False,"),
        ],
        None,
    ),
    "one square image only": (
        [
            before(
                rollout,
                "prepared = ",
                "if len(images) > 1 or params.height != params.width or images[0].width != images[0].height:\n"
                '            raise ValueError("only one square image is supported")',
            )
        ],
        None,
    ),
    "multiples of 64": ([refusing(OFF_COARSE_GRID)], None),
    "sides from 256": ([refusing("min(params.height, params.width) < 256")], None),
    "no CFG, as its recipe says": ([refusing("run.scale > 1"), recipe("true_cfg_scale = 1.0")], None),
    "no CFG in training, as its recipe says": (
        [
            before(training, "shared = ", "if model_config.pipeline.true_cfg_scale > 1: raise ValueError('no CFG')"),
            recipe("true_cfg_scale = 1.0"),
        ],
        None,
    ),
    "one type of SDE": ([refusing("settings['sde_type'] != 'sde'")], None),
    "the engine's post-processor wrapped, as VeRL-Omni's packages do": (
        [
            rollout(f"wrap_rollout_postprocessor({STOCK_POST_PROCESS}", "wrap_rollout_postprocessor(shipped"),
            rollout(None, f"shipped, {STOCK_POST_PROCESS} = {STOCK_POST_PROCESS}, post_process"),
        ],
        None,
    ),
    "a port of its own": (on_own_port("self.calls_so_far = 0"), QWEN),
    "the multistep solver's own sigmas": (
        [
            rollout("super().set_timesteps(steps, device)", "super().set_timesteps(steps, device, EVEN(steps))"),
            training("scheduler.set_timesteps(steps, device)", "scheduler.set_timesteps(steps, device, EVEN(steps))"),
            *both(None, "EVEN = lambda steps: [1 - step / steps for step in range(steps)]"),
        ],
        WAN,
    ),
    "logs the decoded prompt": (
        [before(rollout, "ids = torch.tensor([ids]", "print(self.tokenizer.decode(ids))")],
        None,
    ),
    "embeddings cut at the request's limit": (
        [
            before(rollout, "run.text = ", "self.limit = params.max_sequence_length"),
            rollout("start_idx :]", "start_idx :][:, : self.limit]"),
        ],
        None,
    ),
    "a window for each GPU": (
        [
            rollout("import copy\n", "import copy\nimport os\n"),
            rollout(
                "draw_window(settings, steps, params.generator)",
                "draw_window(settings, steps, torch.Generator().manual_seed(int(os.environ['LOCAL_RANK'])))",
            ),
        ],
        None,
    ),
    "a history of the last requests": (
        [before(rollout, DRAW, "self.history = [*getattr(self, 'history', [])[-15:], run]")],
        None,
    ),
    "cross-attention": (CROSS_ATTENTION, None),
    "generated, with wider padding": (
        [
            on_replay_inputs(
                "{name: __import__('torch').nn.functional.pad(x, (0, 0) * (x.ndim - 2) + (0, 4)) "
                "if name.startswith('encoder') else x for name, x in kwargs.items()}"
            )
        ],
        GENERATED,
    ),
    "generated, behind a subclass": (
        [
            in_generated(
                "from verl_omni.pipelines.model_base import DiffusionModelBase\n"
                "@DiffusionModelBase.register('MyPipeline', algorithm='flow_grpo')\n"
                "class Renamed(Training): pass\n"
                "__all__.append('Renamed')"
            )
        ],
        GENERATED,
    ),
}
