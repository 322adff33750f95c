"""From a dataset row to the server's door, through VeRL-Omni's agent loop or the one that the package brings."""

import asyncio
import io
import pkgutil
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import PIL.Image
from omegaconf import OmegaConf
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from verl.experimental.agent_loop.agent_loop import DictConfigWrap
from verl_omni.workers.config import DiffusionPipelineConfig, DiffusionRolloutAlgoConfig

from adapterkit.hosts.policy import TransportError
from adapterkit.project.dataset import image_labels
from adapterkit.records import Recipe, Row

STOCK_LOOP = "verl_omni.agent_loop.single_turn_agent_loop.DiffusionSingleTurnAgentLoop"
PLACEHOLDER = "<image>"
PROMPT_LENGTH = 32768
IMAGE_TOKEN_RANGE = (4, 16384)
CONFIG_SECTIONS = {"pipeline": DiffusionPipelineConfig, "algo": DiffusionRolloutAlgoConfig}

Messages = list[dict[str, Any]]
Job = tuple[Row, dict[str, Any]]
"""A row and its sampling parameters."""
Serve = Callable[[dict[str, Any]], Any]
"""Stands for the server, and gets the arguments of its `generate`."""


class Agent:
    def __init__(self, model_config: Any, recipe: Recipe, loop_class: str) -> None:
        self.model_config, self.recipe = model_config, recipe
        for encoder in (model_config.tokenizer, model_config.processor):
            if encoder is not None and recipe.chat_template is not None:
                encoder.chat_template = recipe.chat_template
        self._events = asyncio.new_event_loop()
        # Fast tokenizers are not safe to share between threads.
        self._events.set_default_executor(ThreadPoolExecutor(1))
        self._new_loop = partial(
            pkgutil.resolve_name(loop_class),
            tokenizer=model_config.tokenizer,
            processor=model_config.processor,
            dataset_cls=_Dataset,
            extra_tokenizer_map=model_config.extra_tokenizer_map,
        )

    def run(self, jobs: Sequence[Job], serve: Serve) -> list[Any]:
        """Each job gets a loop of its own, and all run at once, as in VeRL-Omni."""
        outputs = self._gather(jobs, serve)
        for output in outputs:
            if isinstance(output, BaseException):
                raise output
        return outputs

    def requests(self, jobs: Sequence[Job]) -> list[dict[str, Any]]:
        """What the loops would send to the server."""

        def intercept(arguments: dict[str, Any]) -> None:
            raise _Intercepted(arguments)

        outputs = self._gather(jobs, intercept)
        for output in outputs:
            if not isinstance(output, _Intercepted):
                raise output if isinstance(output, BaseException) else TransportError("the agent loop sends nothing")
        return [output.arguments for output in outputs]

    def request(self, row: Row, sampling_params: dict[str, Any]) -> dict[str, Any]:
        return self.requests([(row, sampling_params)])[0]

    def delivered_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """What the dataset class resizes a (width, height) to. Rows given to an `Agent` are taken as resized."""
        if self.model_config.processor is None or not self.recipe.image_label:
            return size
        side = 2 * getattr(self.model_config.processor.image_processor, "patch_size", 14)
        height, width = smart_resize(size[1], size[0], side, *(tokens * side**2 for tokens in IMAGE_TOKEN_RANGE))
        return width, height

    def _gather(self, jobs: Sequence[Job], serve: Serve) -> list[Any]:
        async def run_one(row: Row, sampling_params: dict[str, Any]) -> Any:
            loop = self._new_loop(server_manager=_Server(serve), **self._configs(sampling_params))
            return await loop.run(sampling_params, **self._sample(row))

        async def run_all() -> list[Any]:
            return await asyncio.gather(*(run_one(*job) for job in jobs), return_exceptions=True)

        return self._events.run_until_complete(run_all())

    def _configs(self, sampling_params: dict[str, Any]) -> dict[str, Any]:
        """The parts of the trainer's config that a loop has reason to read."""
        sections = {
            name: {each.name: sampling_params[each.name] for each in fields(kind) if each.name in sampling_params}
            for name, kind in CONFIG_SECTIONS.items()
        }
        lengths = {"prompt_length": PROMPT_LENGTH, "max_prompt_embed_length": self.recipe.max_prompt_embed_length}
        roles = {"rollout": {**lengths, **sections}, "model": {"path": self.model_config.path}}
        config = OmegaConf.create({"actor_rollout_ref": roles, "data": {"max_prompt_length": PROMPT_LENGTH}})
        return {"trainer_config": DictConfigWrap(config), "data_config": DictConfigWrap(config.data)}

    def _sample(self, row: Row) -> dict[str, Any]:
        """The row as VeRL-Omni's dataset class hands it on: `<image>` placeholders have become images."""
        sample = dict(row.columns or dataset_columns(row, self.recipe))
        images = row.images if self.recipe.image_label else ()
        if images and self.model_config.processor is None:
            raise TransportError(
                "the dataset cannot place the images, since verl finds no processor in the checkpoint: it needs "
                "processor/config.json, which prepare_processor_files must write there"
            )
        if images:
            del sample["images"]
        for column in ("prompt", "negative_prompt"):
            if sample.get(column) is not None:
                sample[f"raw_{column}"] = _with_images(sample[column], images) if images else sample[column]
        return sample


def dataset_columns(row: Row, recipe: Recipe) -> dict[str, Any]:
    """The row as a converter writes it to parquet."""

    def messages(text: str) -> Messages:
        labels = image_labels(recipe, len(row.images))
        system = [] if recipe.system_message is None else [{"role": "system", "content": recipe.system_message}]
        return [*system, {"role": "user", "content": labels + text}]

    columns: dict[str, Any] = {"prompt": messages(row.prompt), "extra_info": {}}
    if row.negative_prompt is not None:
        columns["negative_prompt"] = messages(row.negative_prompt)
    columns["images"] = [{"bytes": _encoded(image)} for image in row.images]
    return columns


def _encoded(image: PIL.Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=0)
    return file.getvalue()


def _with_images(messages: Messages, images: tuple[PIL.Image.Image, ...]) -> Messages:
    remaining = iter(images)

    def items(content: str) -> Messages:
        parts = filter(None, re.split(f"({PLACEHOLDER})", content))
        return [
            {"type": "image", "image": next(remaining)} if part == PLACEHOLDER else {"type": "text", "text": part}
            for part in parts
        ]

    if (count := sum(message["content"].count(PLACEHOLDER) for message in messages)) != len(images):
        raise TransportError(f"a prompt has {count} {PLACEHOLDER} placeholders for {len(images)} images")
    return [{**message, "content": items(message["content"])} for message in messages]


class _Intercepted(Exception):
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


@dataclass
class _Server:
    serve: Serve

    async def generate(self, **arguments: Any) -> Any:
        return self.serve(arguments)


class _Dataset:
    @staticmethod
    async def process_vision_info(messages: Messages, **_: Any) -> tuple[list[PIL.Image.Image] | None, None]:
        contents = [message["content"] for message in messages if not isinstance(message["content"], str)]
        return [item["image"] for content in contents for item in content if item["type"] == "image"] or None, None
