"""A pipeline's conventions, as data. Templates render a profile; importing this loads no torch."""

from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from adapterkit.errors import CannotRun
from adapterkit.files import read_small
from adapterkit.records import Recipe

STORED = Path(__file__).with_name("profiles")
EDIT_SUFFIX = "-edit"

# Names become code, so nothing else may pass for one.
_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_DOTTED = rf"{_NAME}(\.{_NAME})*"
Name = Annotated[str, Field(pattern=f"^{_NAME}$")]
Attribute = Annotated[str, Field(pattern=f"^{_DOTTED}$")]
Reference = Annotated[str, Field(pattern=f"^{_DOTTED}:{_NAME}$")]
Constant = bool | int | float | str


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Latents(Record):
    argument: Name = "hidden_states"
    layout: Literal["tokens", "image", "video"] = "tokens"
    """What the scheduler steps: (B, tokens, C), (B, C, h, w) or (B, C, frames, h, w)."""
    channels: PositiveInt = 64
    token_pixels: PositiveInt = 16
    """The side of the square of pixels that one token covers. Sizes are multiples of it."""
    patch: PositiveInt = 1
    """The side of the square of latent cells that the transformer joins into one token."""
    as_list: bool = False
    """The transformer takes and returns a list with one tensor for each sample."""
    frame_axis: bool = False
    """The transformer takes an image as a video of one frame."""


class Timestep(Record):
    """The transformer gets `t / divisor`, or `(1000 - t) / divisor` if it counts up."""

    argument: Name = "timestep"
    divisor: PositiveFloat = 1000
    counts_up: bool = False


class Prompt(Record):
    argument: Name = "encoder_hidden_states"
    mask_argument: Name | None = None
    as_list: bool = False
    """The transformer takes a list of unpadded rows."""
    tokenizers: dict[Attribute, str | None]
    """Each tokenizer of the pipeline, and the extra tokenizer whose ids it stands for. None: the main ids."""
    image_token: str | None = None
    """The token that the processor repeats for each image, if the ids hold the images."""
    separator_token: str | None = None
    """A token that the chat template adds only to keep pieces of text apart. The rollout drops it."""


class Cfg(Record):
    """`anchor + scale * (positive - negative)`, then rescaled."""

    knob: Literal["true_cfg_scale", "guidance_scale"]
    threshold: Literal[0, 1] = 1
    """CFG is on when the knob is above this."""
    anchor: Literal["negative", "positive"] = "negative"
    rescale: Literal["none", "match_norm", "cap_norm"] = "none"
    has_default_negative: bool = False
    """Without a negative prompt the pipeline takes `recipe.negative_prompt`, rather than turning CFG off."""


class Concat(Record):
    """How condition latents join the noisy ones."""

    axis: PositiveInt = 1
    first: bool = False
    cropped: bool = True
    """The prediction covers the condition too, and is cut back to the target."""


class Argument(Record):
    """A further argument of the transformer, the same at every step. The rollout records it for training."""

    name: Name
    follows: Literal["prompt", "size", "condition"]
    form: Literal["batched", "shared", "list"] = "batched"
    """A tensor with a batch axis, a tensor without one, or a list with an entry for each sample."""
    positions: bool = False
    """Whole numbers, which travel as int64 so that no cast to bf16 rounds them."""


class Schedule(Record):
    sigmas: Literal["linear", "scheduler"] = "linear"
    """Evenly spaced from 1 to 1/steps before the shift, or left to the scheduler."""
    sigma_min: float | None = None
    mu: Literal["none", "line"] | float | Reference = "line"
    """The dynamic shift: a line in the token count, a constant, or a function of tokens and steps."""
    shift_key: str | None = None
    """Where the config of a multistep scheduler holds its shift. Euler steps replace that scheduler."""


class Fixups(Record):
    """What no trace of diffusers can show: where the vLLM-Omni port needs help."""

    pre_process: Reference | None = None
    """The factory of the port's own pre-processing."""
    single_image: bool = False
    """The port takes an image, and refuses a list."""
    image_encoder_method: Name | None = None
    """A method to which the port gives the resized image, where diffusers gives the original."""
    forward_arguments: tuple[Name, ...] = ()
    """Sampling settings that the port reads from the arguments of `forward` alone."""
    attributes: dict[Attribute, Constant] = {}
    """Attributes of the port that differ from diffusers', with the right values."""
    extra_args: dict[str, Constant] = {}
    """Switches that the port needs in every request."""
    undeclared_image_input: bool = False
    """The port does not say that it takes an image, so the engine's warm-up would bring none."""
    wrong_mu: bool = False
    """The port works the dynamic shift out differently from diffusers."""
    uneven_sigmas: bool = False
    """The port does not space its sigmas evenly, and diffusers does."""
    fixed_text_length: bool = False
    """The port ignores the request's `max_sequence_length`."""
    positional_arguments: tuple[Name, ...] = ()
    """The arguments that the port passes to the transformer by position."""
    batched_cfg: bool = False
    """The port evaluates both CFG branches in one call."""
    ignores_padding: bool = False
    """The port's transformer masks nothing, so branches of unequal length need a call each."""
    negative_first: bool = False
    """The port evaluates the negative CFG branch before the positive one."""
    unrepeated_prompt: bool = False
    """The port does not repeat the prompt's embeddings for each of several outputs."""
    trimmed_arguments: tuple[Name, ...] = ()
    """Position ids of which the port passes more than there are tokens."""
    lora_renames: dict[str, str] = {}
    """Layer names in diffusers, and in the port."""
    fused_layers: dict[Name, tuple[Name, ...]] = {}
    """Layers that the port fuses without telling its LoRA manager."""
    plain_linears: tuple[str, ...] = ()
    """LoRA targets that are `nn.Linear` layers in the port, to which the engine cannot bind a LoRA."""
    ulysses_patch: Reference | None = None
    """VeRL-Omni's repair of the text mask under sequence parallelism, which it applies by architecture name."""


class Profile(Record):
    pipeline: Reference
    rollout_base: Reference
    call_arguments: tuple[Name, ...] = ()
    """The settings that the diffusers pipeline takes."""
    blocks: tuple[Name, ...] = ()
    """The classes of the transformer's blocks."""
    latents: Latents = Latents()
    timestep: Timestep = Timestep()
    negated: bool = False
    """The transformer predicts data minus noise, the opposite of what the scheduler takes."""
    prompt: Prompt
    guidance_argument: Name | None = None
    """The argument that takes `guidance_scale`."""
    cfg: Cfg | None = None
    concat: Concat | None = None
    size_follows_image: bool = False
    """The pipeline ignores the requested size, and takes one from the condition image."""
    arguments: tuple[Argument, ...] = ()
    constants: dict[Name, Constant] = {}
    """Plain values that the transformer gets in every call."""
    schedule: Schedule = Schedule()
    recipe: Recipe = Recipe()
    fixups: Fixups = Fixups()

    @model_validator(mode="after")
    def _parts_fit(self) -> "Profile":
        sources: set[str | None] = {*self.recipe.extra_tokenizers}
        if set(self.prompt.tokenizers.values()) != (sources or {None}):
            raise ValueError("prompt.tokenizers must name each of recipe.extra_tokenizers, or else only the main ids")
        if self.takes_images != bool(self.concat or any(each.follows == "condition" for each in self.arguments)):
            raise ValueError("recipe.max_images is above 0 exactly when `concat` or an argument carries a condition")
        return self

    @property
    def family(self) -> str:
        return self.pipeline.partition(":")[2]

    @property
    def takes_images(self) -> bool:
        return self.recipe.max_images > 0

    @property
    def needs_agent_loop(self) -> bool:
        """VeRL-Omni's own loop delivers only the images that a processor expands into the prompt."""
        return self.takes_images and self.prompt.image_token is None

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


def load_profile(path: Path) -> Profile:
    try:
        return Profile.model_validate_json(read_small(path).decode("utf-8-sig", "replace"))
    except OSError as error:
        raise CannotRun(f"cannot read the profile {path}: {error.strerror}") from error
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc'])) or 'the file'}: {each['msg']}" for each in error.errors())
        raise CannotRun(f"{path} is not a valid profile. {'; '.join(problems)}") from error


@cache
def stored_profiles() -> dict[str, Profile]:
    """By family. A family that works with and without images has a second entry, named with `EDIT_SUFFIX`."""
    return {path.stem: load_profile(path) for path in sorted(STORED.glob("*.json"), key=lambda path: path.stem)}


def stored_profile(family: str, edit: bool = False) -> Profile:
    """`edit` chooses the mode of a family that has two."""
    profiles = stored_profiles()
    if family not in profiles:
        families = ", ".join(dict.fromkeys(profile.family for profile in profiles.values()))
        raise CannotRun(f"{family!r} is not a reference family. They are: {families}")
    return profiles.get(family + EDIT_SUFFIX, profiles[family]) if edit else profiles[family]
