"""Grids of samples and the plot of a run, as PNG bytes."""

import io
import math
from collections.abc import Mapping, Sequence

import torch
from PIL import Image

COLUMNS = 4


def to_image(sample: torch.Tensor) -> Image.Image:
    """A uint8 picture, or a video with its frames side by side."""
    picture = torch.cat(list(sample), dim=-1) if sample.ndim == 4 else sample
    return Image.fromarray(picture.permute(1, 2, 0).cpu().numpy())


def sample_grid(samples: Sequence[torch.Tensor]) -> bytes:
    images = [to_image(sample) for sample in samples]
    width, height = images[0].size
    grid = Image.new("RGB", (width * min(COLUMNS, len(images)), height * math.ceil(len(images) / COLUMNS)))
    for index, image in enumerate(images):
        grid.paste(image, (width * (index % COLUMNS), height * (index // COLUMNS)))
    file = io.BytesIO()
    grid.save(file, "PNG")
    return file.getvalue()


def plot(history: Sequence[Mapping[str, float]]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5))
    for axes, name in zip(figure.subplots(2, sharex=True), ("reward_mean", "ratio_max_error"), strict=True):
        axes.plot([line["step"] for line in history], [line[name] for line in history], marker=".")
        axes.set_ylabel(name)
    axes.set_xlabel("step")
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()
