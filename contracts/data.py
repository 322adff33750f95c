"""The parquet file that `--data` names suits the package."""

from __future__ import annotations

import dataclasses
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from PIL import Image

from adapterkit.contracts.cases import Case
from adapterkit.contracts.definition import VERL_OMNI, NotApplicable, Violation, contract
from adapterkit.errors import CannotRun
from adapterkit.hosts.policy import TransportError
from adapterkit.project import dataset
from adapterkit.project.dataset import BadRow, Record, Table
from adapterkit.records import Row
from adapterkit.reference_models.twins.trimming import is_trimmed

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject

CONVERT = "Write the file with the package's prepare_data.py."
PLACEHOLDERS = ("<image>", "<video>", "<audio>")
ROWS_SHOWN = 5
ASPECT_TOLERANCE = 0.01
MOST_PIXELS = 1 << 21
"""A larger image is probed at this area: it already takes thousands of tokens."""


def _needs_data(subject: Subject) -> Path:
    if subject.data is None:
        raise NotApplicable("no --data file was given")
    return subject.data


def _table(subject: Subject) -> Table:
    return Table(_needs_data(subject))


def _check_rows(subject: Subject, fault: str, check: Callable[[Record], object]) -> None:
    """Fail if `check` raises `BadRow` for any row, and show the first few."""
    table, count, shown = _table(subject), 0, []
    for index, record in enumerate(table):
        subject.report_progress(f"row {index:,} of {len(table):,}")
        try:
            check(record)
        except BadRow as error:
            count += 1
            if count <= ROWS_SHOWN:
                shown.append(f"row {index}: {error}")
    if count:
        raise Violation(f"{count} of {len(table)} rows in {table.path.name}: {fault}", "\n".join(shown))


@contract("data-schema", remedy=CONVERT, after=("loads",), hosts=VERL_OMNI)
def schema(subject: Subject) -> None:
    """Every row has the columns that the dataset class, the model and the reward read.

    The reward's columns are first read after a whole batch has been rolled out. Without a negative prompt, true CFG is
    refused or silently off.
    """
    table, recipe = _table(subject), subject.policy.model.recipe
    needed = ["prompt", "data_source", "reward_model"]
    needed += ["negative_prompt"] * (recipe.true_cfg_scale > 1) + ["images"] * (recipe.min_images > 0)
    if missing := [column for column in needed if column not in table.columns]:
        raise Violation(f"{table.path.name} has no column {' or '.join(missing)}", f"it has {table.columns}")
    if not len(table):
        raise Violation(f"{table.path.name} has no rows")

    def check(record: Record) -> None:
        if "negative_prompt" not in dataset.chats(record) and "negative_prompt" in record:
            raise BadRow("`negative_prompt` is null")
        dataset.check_image_count(record, recipe)
        if not isinstance(record["data_source"], str):
            raise BadRow(f"`data_source` must be a string, not {record['data_source']!r:.80}")
        if not (isinstance(record["reward_model"], dict) and "ground_truth" in record["reward_model"]):
            raise BadRow(f"`reward_model` must hold `ground_truth`, and is {record['reward_model']!r:.80}")
        if not isinstance(record.get("extra_info") or {}, dict):
            raise BadRow(f"`extra_info` must be a dictionary, not {record['extra_info']!r:.80}")

    _check_rows(subject, "a column holds the wrong kind of value", check)


@contract(
    "data-images",
    remedy="Replace those images, or drop their rows.",
    after=("data-schema", "condition-delivery"),
    hosts=VERL_OMNI,
)
def images(subject: Subject) -> None:
    """Every condition image decodes.

    Images are decoded when their batch comes up, so one broken file can stop a run hours after it began.
    """
    table = _table(subject)
    subject.needs_images()
    _check_rows(subject, "an image is broken", lambda row: [*map(dataset.decode_image, dataset.image_entries(row))])
    policy, recipe = subject.verl, subject.policy.model.recipe
    if policy.adapters.agent_loop and not recipe.image_label:
        row = dataset.as_row(table[0], recipe)
        try:
            policy.agent.request(row, policy.sampling_params(Case().sampling(recipe), 0))
        except CannotRun:
            raise
        except Exception as error:
            message = f"the package's agent loop cannot read the images as {table.path.name} holds them"
            raise Violation(message, f"row 0: {type(error).__name__}: {error}") from error


@contract("data-placeholders", remedy=CONVERT, after=("data-schema",), hosts=VERL_OMNI)
def placeholders(subject: Subject) -> None:
    """The prompt and the negative prompt each have one `<image>` for each image that the text encoder sees.

    The dataset class asserts it, row by row, during training. Where the encoder sees no image, a placeholder is read
    as text.
    """
    _needs_data(subject)
    sees_images = bool(subject.policy.model.recipe.image_label)

    def check(record: Record) -> None:
        count = len(dataset.image_entries(record)) if sees_images else 0
        for column, chat in dataset.chats(record).items():
            for placeholder, wanted in zip(PLACEHOLDERS, (count, 0, 0), strict=True):
                if (found := sum(message["content"].count(placeholder) for message in chat)) != wanted:
                    raise BadRow(f"`{column}` has {found} {placeholder}, and needs {wanted}")

    _check_rows(subject, "the placeholders do not match the images", check)


@contract("data-template", remedy=CONVERT, after=("data-placeholders",), hosts=VERL_OMNI)
def template(subject: Subject) -> None:
    """Every prompt is in the model's own template.

    The pipeline cuts its template off by a count of tokens, so another one silently changes what the policy is asked.
    """
    _needs_data(subject)
    recipe, agent = subject.policy.model.recipe, subject.verl.agent
    templater = agent.model_config.get_processor()
    markers = [marker for marker in agent.model_config.tokenizer.get_added_vocab() if len(marker) > 3]
    system = [] if recipe.system_message is None else [{"role": "system", "content": recipe.system_message}]

    def render(chat: dataset.Chat) -> str:
        return str(templater.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))

    def check(record: Record) -> None:
        labels = dataset.image_labels(recipe, len(dataset.image_entries(record)))
        for column, chat in dataset.chats(record).items():
            text = chat[-1]["content"]
            if not text.startswith(labels):
                raise BadRow(f"`{column}` must begin with {labels!r}, and is {text!r:.80}")
            if marker := next((marker for marker in markers if marker in text), None):
                raise BadRow(f"`{column}` holds {marker}, which is the chat template's to add")
            # Messages that the chat template leaves out do no harm.
            expected = [*system, {"role": "user", "content": text}]
            if chat != expected and render(chat) != render(expected):
                raise BadRow(f"`{column}` {_first_difference(render(expected), render(chat))}")

    _check_rows(subject, "a prompt is not in the model's template", check)


def _first_difference(expected: str, actual: str) -> str:
    agreeing = takewhile(lambda pair: pair[0] == pair[1], zip(expected, actual, strict=False))
    start = max(0, len(list(agreeing)) - 20)
    return f"reads {actual[start : start + 80]!r}, where the model expects {expected[start : start + 80]!r}"


@contract(
    "data-aspect-ratios",
    remedy="Give every row the same number of images, and pad or crop them to one size, as prepare_data.py does.",
    after=("data-images",),
    hosts=VERL_OMNI,
)
def aspect_ratios(subject: Subject) -> None:
    """Every row has as many condition images as the others, in the same aspect ratios.

    VeRL-Omni stacks the condition latents of a batch, which fails when their lengths differ. Ratios that give the same
    length, such as 2:1 and 1:2, are worse: the batch shares one sample's positions. What counts is the size that
    arrives: for a processor, the dataset class rounds each side to whole image tokens.
    """
    _needs_data(subject)
    subject.needs_images()

    def sizes(record: Record) -> tuple[tuple[int, int], ...]:
        stored = [dataset.image_size(entry) for entry in dataset.image_entries(record)]
        try:
            return tuple(map(subject.verl.agent.delivered_size, stored))
        except ValueError as error:
            raise BadRow(f"the dataset class refuses an image: {error}") from error

    counts: Counter[tuple[tuple[int, int], ...]] = Counter()
    _check_rows(subject, "an image is broken", lambda record: counts.update([sizes(record)]))
    if len(counts) < 2:
        return
    usual, any_size = counts.most_common(1)[0][0], _evens_out_sizes(subject)

    def fits(size: tuple[int, int], other: tuple[int, int]) -> bool:
        same_ratio = math.isclose(size[0] / size[1], other[0] / other[1], rel_tol=ASPECT_TOLERANCE)
        return size == other or (any_size and same_ratio)

    def check(record: Record) -> None:
        own = sizes(record)
        if len(own) != len(usual) or not all(map(fits, own, usual)):
            shown = [" and ".join(f"{width}x{height}" for width, height in each) or "none" for each in (own, usual)]
            raise BadRow(f"its images arrive as {shown[0]}, and most as {shown[1]}")

    _check_rows(subject, "the images cannot share a batch with those of the other rows", check)


def _probe(subject: Subject, *rows: Row) -> torch.Tensor:
    """The latents of the simplest rollout of these rows."""
    sampling = subject.acceptance.trial(Case()).sampling
    return subject.policy.roll_out(rows, [0] * len(rows), sampling).latents


def _evens_out_sizes(subject: Subject) -> bool:
    """Whether the rollout scales images of one aspect ratio to one size."""
    [small] = Case(image_size=(64, 64)).rows(subject.policy.model.recipe)
    large = dataclasses.replace(small, images=tuple(image.resize((128, 128)) for image in small.images))
    try:
        _probe(subject, small, large)
    except TransportError:
        return False
    return True


@contract(
    "data-prompt-length",
    remedy="Shorten those prompts or drop their rows. Images take tokens too, where the text encoder sees them.",
    after=("data-template", "data-aspect-ratios"),
    hosts=VERL_OMNI,
)
def prompt_length(subject: Subject) -> None:
    """The end of every prompt reaches the model.

    Most pipelines cut a long prompt without a word, and the reward then judges what the policy was never asked for.
    """
    _needs_data(subject)
    try:
        _check_lengths(subject, by_words=not subject.setup.package.model)
    except Violation as violation:
        if not is_trimmed(subject.policy.model.path):
            raise
        # A trimmed vocabulary takes more tokens than the real one, and counting words takes fewer.
        _check_lengths(subject, by_words=True)
        raise NotApplicable("only the real tokenizer can measure the longest prompts: pass --model") from violation


def _check_lengths(subject: Subject, by_words: bool) -> None:
    recipe = subject.policy.model.recipe
    tokenizer = subject.verl.agent.model_config.tokenizer
    subject.acceptance.trial(Case())  # What fails with any prompt is not the fault of a long one.

    def as_tokenized(text: str) -> str:
        # A stored twin spells most words out. The real tokenizer takes at least one token for each.
        return " ".join("a" for _ in text.split()) if by_words else text

    def length(text: str) -> int:
        return len(tokenizer.tokenize(as_tokenized(text)))

    examples: dict[int, tuple[str, tuple[int, ...]]] = {}

    def collect(record: Record) -> None:
        areas = tuple(math.prod(dataset.image_size(entry)) for entry in dataset.image_entries(record))
        for text in dataset.user_words(record, recipe).values():
            example = as_tokenized(text), areas
            examples[length(text)] = max(examples.get(length(text), example), example, key=lambda each: sum(each[1]))

    _check_rows(subject, "a row is broken", collect)
    lengths = sorted(examples)
    most = max(recipe.max_sequence_length, recipe.max_prompt_embed_length or 0)

    def is_cut(tokens: int) -> bool:
        subject.report_progress(f"a prompt of {tokens:,} tokens")
        # Far past every limit, there is no need to ask, and the text encoder might take minutes.
        return tokens > 4 * most or not _end_matters(subject, *examples[tokens])

    if not lengths or not is_cut(lengths[-1]):
        return
    shortest_cut = lengths[bisect_left(lengths, True, key=is_cut)]

    def check(record: Record) -> None:
        for column, text in dataset.user_words(record, recipe).items():
            if length(text) >= shortest_cut:
                raise BadRow(f"`{column}` has at least {length(text)} tokens of its own, and ends {text[-40:]!r}")

    _check_rows(subject, "a prompt is too long, so it is truncated or refused", check)


def _end_matters(subject: Subject, text: str, areas: tuple[int, ...]) -> bool:
    """Whether the rollout takes the prompt, beside images of these areas, and follows a change to its end."""
    [row] = Case(images=len(areas)).rows(subject.policy.model.recipe)
    if subject.policy.model.recipe.image_label:
        sides = [math.isqrt(min(area, MOST_PIXELS)) for area in areas]
        row = dataclasses.replace(row, images=tuple(Image.new("RGB", (side, side), "gray") for side in sides))
    stem = text.rstrip()[:-1]
    try:
        one, other = (_probe(subject, dataclasses.replace(row, prompt=stem + end)) for end in "ab")
    except (CannotRun, MemoryError):
        raise
    except Exception:  # A short prompt ran, so the length is the cause, whatever the error says.
        return False
    return not torch.equal(one, other)
