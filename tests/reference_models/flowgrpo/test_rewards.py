import pytest
import torch

from adapterkit.records import Row
from adapterkit.reference_models.flowgrpo.failures import TrainingFailed
from adapterkit.reference_models.flowgrpo.rewards import colour, jpeg, score

ROWS = [Row("a"), Row("b")]


@pytest.mark.parametrize("frames", [(), (2,)])
def test_built_in_rewards_on_pictures_and_videos(frames):
    red, cyan = (
        torch.tensor(rgb).byte().view(3, 1, 1).expand(*frames, 3, 16, 16) for rgb in ([255, 0, 0], [0, 255, 255])
    )
    noise = torch.randint(256, red.shape, generator=torch.Generator().manual_seed(0)).byte()
    assert score(colour, torch.stack([red, cyan]), ROWS).tolist() == [1, 0]
    flat, noisy = score(jpeg, torch.stack([red, noise]), ROWS)
    assert 0 > flat > noisy


@pytest.mark.parametrize(
    ("answer", "message"),
    [(1.0, "2 numbers"), (None, "2 numbers"), (["a", "b"], "2 numbers"), ([0, torch.nan], "finite")],
)
def test_an_unusable_answer_is_named(answer, message):
    with pytest.raises(TrainingFailed, match=message):
        score(lambda media, rows: answer, torch.zeros(2, 3, 4, 4), ROWS)
