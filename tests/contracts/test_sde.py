"""The contracts' own SDE maths against the scheduler that the host provides: two derivations of one step."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adapterkit.contracts.sde import expected_step
from adapterkit.hosts.verl_omni.embedded.scheduler import FlowMatchSDEDiscreteScheduler


@given(kind=st.sampled_from(["sde", "cps", "dance_sde"]), noise_level=st.floats(0.1, 0.95), index=st.integers(0, 3))
def test_both_derivations_give_one_step(kind, noise_level, index):
    scheduler = FlowMatchSDEDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(5)
    torch.manual_seed(0)
    latent, velocity = torch.randn(2, 1, 64)
    landed, score, mean, _ = scheduler.sample_previous_step(
        latent, velocity, scheduler.timesteps[index, None], noise_level=noise_level, sde_type=kind
    )
    step = expected_step(kind, noise_level, scheduler.sigmas.tolist(), index, latent, velocity, landed)
    torch.testing.assert_close(step.mean.float(), mean)
    assert step.log_probs[0] == pytest.approx(score.item(), abs=1e-5)
