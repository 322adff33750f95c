import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adapterkit.calls import compare, evaluations, record_calls, unmatched


class Transformer(torch.nn.Module):
    def forward(self, hidden_states, text, text_mask=None, img_ids=None, guidance=None, return_dict=True):
        return (hidden_states * (2 if guidance is None else 3),)


def recorded(*calls):
    module = Transformer()
    with record_calls(module) as found:
        for args, kwargs in calls:
            module(*args, **kwargs)
    return evaluations(found)


@given(lengths=st.lists(st.integers(1, 5), min_size=1, max_size=4), padding=st.integers(0, 3))
def test_batching_padding_and_calling_convention_make_no_difference(lengths, padding):
    latents, ids = torch.randn(len(lengths), 4, 2), torch.arange(len(lengths) * 3).view(-1, 3)
    text = torch.randn(len(lengths), max(lengths) + padding, 3)
    mask = torch.arange(text.shape[1]) < torch.tensor(lengths)[:, None]
    together = recorded(((latents, text, mask, ids, torch.ones(1)), {"return_dict": False}))
    apart = recorded(
        *(
            (
                (),
                {
                    "text": text[None, i, :n],
                    "hidden_states": latents[None, i],
                    "img_ids": ids,
                    "guidance": torch.ones(1),
                },
            )
            for i, n in enumerate(lengths)
        )
    )
    assert unmatched(together, apart[::-1], 0) == unmatched(apart, together, 0) == []


def test_a_record_is_not_changed_by_what_the_caller_does_next():
    latents = torch.ones(1, 2)
    [evaluation] = recorded(((latents, torch.ones(1, 1)), {}))
    latents.zero_()
    assert evaluation.latent_input.tolist() == [1, 1]


def test_the_first_differing_argument_is_named():
    latents, text = torch.ones(1, 2), torch.ones(1, 3)
    [difference] = unmatched(
        recorded(((latents, text), {"guidance": torch.ones(1)})), recorded(((latents, text), {})), 0
    )
    assert str(difference) == "guidance: expected 1, got nothing"


@pytest.mark.parametrize(
    ("actual", "says"),
    [
        ([1.0, 2.001], "x[1]: expected 2, got 2.001"),
        ([float("nan"), 2.0], "x[0]: expected 1, got nan"),
        ([0.0, 0.0], "all the wrong values are zeros"),
        ([1.0], "expected shape (2,), got (1,)"),
    ],
)
def test_compare_says_where_and_how(actual, says):
    assert says in str(compare("x", torch.tensor([1.0, 2.0]), torch.tensor(actual), 1e-4))


def test_nan_agrees_with_nothing():
    assert compare("x", torch.tensor([float("nan")]), torch.tensor([float("nan")]), 1.0)


def test_whole_numbers_that_a_cast_has_rounded_differ():
    positions = torch.tensor([255, 256, 257])
    assert str(compare("ids", positions, positions.bfloat16(), 5e-5)).startswith("ids[2]: expected 257, got 256")
    assert compare("ids", [positions], [positions.bfloat16()], 5e-5)
    assert compare("extra", {"ids": positions}, {"ids": positions.bfloat16()}, 5e-5)
    assert compare("ids", positions[:2], positions[:2].bfloat16(), 0) is None


def test_an_infinity_in_a_mask_does_not_excuse_its_other_values():
    mask = torch.tensor([0.0, 1.0, -torch.inf])
    assert compare("mask", mask, mask.double(), 5e-5) is None
    assert compare("mask", mask, torch.tensor([0.0, 2.0, -torch.inf]), 5e-5).name == "mask[1]"
    assert compare("mask", mask, torch.tensor([0.0, 1.0, 0.0]), 5e-5).name == "mask[2]"


def test_the_imaginary_part_of_a_rotary_table_counts():
    table = torch.polar(torch.ones(2), torch.tensor([0.0, 1.0]))
    assert compare("rope", table, table.conj().resolve_conj(), 5e-5).name == "rope[1]"
