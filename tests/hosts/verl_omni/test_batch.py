import torch

from adapterkit.hosts.verl_omni import embedded
from adapterkit.records import Sampling
from tests.forking import in_fork


def sum_after_a_change_in_place():
    embedded.install()
    from adapterkit.hosts.verl_omni.batch import MicroBatch

    fields = {"prompt_embeds": torch.ones(1, 3, 2), "prompt_embeds_mask": torch.tensor([[1, 1, 0]])}
    micro_batch = MicroBatch(fields, [0], Sampling(), 1, "cpu")
    micro_batch.embeddings()[0].zero_()
    return micro_batch.embeddings()[0].sum().item()


def test_each_step_gets_embeddings_of_its_own(engine):
    assert in_fork(sum_after_a_change_in_place) == 4
