"""The agent loop turns a dataset row's chat into token ids and images, and asks the rollout server for a sample."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any
from uuid import uuid4

from pydantic import BaseModel

from adapterkit.hosts.verl_omni.embedded.runtime import get_event_loop, simple_timer
from adapterkit.hosts.verl_omni.embedded.tokenization import apply_chat_template, normalize_token_ids

Chat = list[dict[str, Any]]

logger = logging.getLogger(__name__)
_agent_loop_registry: dict[str, dict[str, str]] = {}


def register(agent_name: str) -> Callable[[Any], Any]:
    """Record a loop class under `agent_name`, as a config that Hydra can instantiate."""

    def add(loop: Any) -> Any:
        _agent_loop_registry[agent_name] = {"_target_": f"{loop.__module__}.{loop.__qualname__}"}
        return loop

    return add


class DictConfigWrap:
    """Hides a config from Hydra, which would otherwise instantiate what is in it."""

    def __init__(self, config: Any) -> None:
        self.config = config


class AgentLoopMetrics(BaseModel):
    generate_sequences: float = 0.0
    tool_calls: float = 0.0
    compute_score: float = 0.0
    num_preempted: int = -1


class DiffusionAgentLoopOutput(BaseModel):
    prompt_ids: list[int]
    response_diffusion_output: Any
    response_logprobs: Any = None
    reward_score: float | None = None
    num_turns: int = 0
    metrics: AgentLoopMetrics
    extra_fields: dict[str, Any] = {}


class AgentLoopBase(ABC):
    def __init__(
        self,
        trainer_config: DictConfigWrap,
        server_manager: Any,
        tokenizer: Any,
        processor: Any,
        dataset_cls: Any,
        data_config: DictConfigWrap,
        **kwargs: Any,
    ) -> None:
        self.config, self.data_config = trainer_config.config, data_config.config
        self.rollout_config = self.config.actor_rollout_ref.rollout
        self.server_manager, self.dataset_cls = server_manager, dataset_cls
        self.tokenizer, self.processor = tokenizer, processor
        self.apply_chat_template_kwargs = self.data_config.get("apply_chat_template_kwargs", {})
        self.mm_processor_kwargs = self.data_config.get("mm_processor_kwargs", {})
        self.system_prompt = self._default_system_prompt()
        self.loop = get_event_loop()

    @property
    def _templater(self) -> Any:
        return self.tokenizer if self.processor is None else self.processor

    def _default_system_prompt(self) -> list[int]:
        """What the template puts before the first turn. As in verl, a model with no chat template fails here."""
        options = {"add_generation_prompt": False, "tokenize": True, **self.apply_chat_template_kwargs}
        chats = ([{"role": "user", "content": ""}] * turns for turns in (1, 2))
        one, two = (normalize_token_ids(self._templater.apply_chat_template(chat, **options)) for chat in chats)
        return one[: len(one) - len(two)]

    def _render(self, messages: Chat, tokenize: bool, tools: Any = None) -> Any:
        options = self.apply_chat_template_kwargs
        return apply_chat_template(self._templater, messages, tokenize=tokenize, tools=tools, **options)

    async def process_vision_info(self, messages: Chat) -> dict[str, Any]:
        return await self.process_multi_modal_info(messages)

    async def process_multi_modal_info(self, messages: Chat) -> dict[str, Any]:
        """The chat's images, videos and audio. Without a processor there are none, whatever the chat holds."""
        if self.processor is None:
            return {}
        patch_size = getattr(getattr(self.processor, "image_processor", None), "patch_size", 14)
        extract = getattr(self.dataset_cls, "process_multi_modal_info", None) or self.dataset_cls.process_vision_info
        media = await extract(messages, image_patch_size=patch_size, config=self.data_config)
        kinds = zip(("images", "videos", "audios"), media, strict=False)
        return {kind: items for kind, items in kinds if items is not None}

    async def apply_chat_template(
        self,
        messages: Chat,
        tools: list[dict[str, Any]] | None = None,
        images: list[Any] | None = None,
        videos: list[Any] | None = None,
        audios: list[Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        remove_system_prompt: bool = False,
    ) -> list[int]:
        """The chat's token ids. Past `rollout.prompt_length`, text loses its start; with images, it raises."""
        if videos or audios:
            raise ModuleNotFoundError(
                "The embedded host takes no video or audio in a prompt.",
                name="verl.utils.tokenizer.build_multimodal_processor_inputs",
            )
        encoded = self._render(messages, tokenize=self.processor is None, tools=tools)
        if self.processor is not None:
            options = self.mm_processor_kwargs if mm_processor_kwargs is None else mm_processor_kwargs
            options = {"return_tensors": "pt", **(options or {})}
            encoded = self.processor(text=[encoded], images=images, videos=None, **options)
        ids = normalize_token_ids(encoded)[len(self.system_prompt) if remove_system_prompt else 0 :]
        limit = self.rollout_config.prompt_length
        if len(ids) > limit:
            excess = f"The prompt has {len(ids)} tokens, more than rollout.prompt_length={limit}"
            if images:
                raise ValueError(f"{excess}, and one with images cannot be cut.")
            logger.warning("%s, and loses its start.", excess)
        return ids[-limit:]

    @abstractmethod
    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> Any:
        """Roll out the dataset row whose columns are `kwargs`."""


@register("diffusion_single_turn_agent")
class DiffusionSingleTurnAgentLoop(AgentLoopBase):
    def __init__(self, *args: Any, extra_tokenizer_map: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.extra_tokenizer_map = extra_tokenizer_map or {}

    async def _tokenize_per_encoder(self, messages: Chat) -> dict[str, list[int]]:
        text = self._render(messages, tokenize=False)
        ids = {}
        for name, entry in self.extra_tokenizer_map.items():
            limit = entry.get("max_length")
            cut = {} if limit is None else {"truncation": True, "max_length": limit}
            ids[name] = entry["tokenizer"](text, add_special_tokens=True, **cut)["input_ids"]
        return ids

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> DiffusionAgentLoopOutput:
        media = await self.process_vision_info(kwargs["raw_prompt"])
        images, videos = media.get("images"), media.get("videos")

        async def encode(chat: Chat | None) -> tuple[Any, Any]:
            if chat is None:
                return None, None
            ids = await self.apply_chat_template(chat, images=images, videos=videos)
            return ids, await self._tokenize_per_encoder(chat) if self.extra_tokenizer_map else None

        ids, extra_ids = await encode(kwargs["raw_prompt"])
        negative_ids, negative_extra_ids = await encode(kwargs.get("raw_negative_prompt"))
        timings: dict[str, float] = {}
        with simple_timer("generate_sequences", timings):
            sample = await self.server_manager.generate(
                request_id=uuid4().hex,
                prompt_ids=ids,
                sampling_params=sampling_params,
                image_data=images,
                video_data=videos,
                negative_prompt_ids=negative_ids,
                extra_prompt_ids=extra_ids,
                negative_extra_prompt_ids=negative_extra_ids,
            )
        preempted = -1 if sample.num_preempted is None else sample.num_preempted
        return DiffusionAgentLoopOutput(
            prompt_ids=ids,
            response_diffusion_output=sample.diffusion_output,
            response_logprobs=sample.log_probs,
            num_turns=2,
            metrics=AgentLoopMetrics(**timings, num_preempted=preempted),
            extra_fields=sample.extra_fields,
        )
