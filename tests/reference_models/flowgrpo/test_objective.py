import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adapterkit.reference_models.flowgrpo.objective import clipped_objective, group_advantages, kl_penalty


def test_each_group_is_normalised_by_itself():
    advantages = group_advantages(torch.tensor([[1.0, 3.0], [500.0, 100.0]]))
    assert advantages.tolist() == [[-1, 1], [1, -1]]


@given(st.floats(-1e4, 1e4, width=32), st.integers(2, 24))
def test_tied_rewards_give_no_advantage(reward, size):
    assert not group_advantages(torch.full((1, size), reward)).any()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (0.5, 2, -1, -1), (1.5, -2, 3, 3), (0.5, -2, 1.6, 0)],
)
def test_clipping_stops_only_the_moves_that_have_gone_far_enough(ratio, advantage, loss, slope):
    log_prob = torch.tensor([math.log(ratio)], requires_grad=True)
    value = clipped_objective(log_prob, torch.zeros(1), torch.tensor([advantage]), clip_range=0.2)
    value.backward()
    assert (value.item(), log_prob.grad.item()) == pytest.approx((loss, slope))


def test_kl_is_that_of_two_normal_distributions():
    mean, reference = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    std = torch.tensor([0.1, 0.5, 2.0])
    pair = (torch.distributions.Normal(each, std.view(3, 1, 1)) for each in (mean, reference))
    torch.testing.assert_close(kl_penalty(mean, reference, std), torch.distributions.kl_divergence(*pair).mean((1, 2)))
