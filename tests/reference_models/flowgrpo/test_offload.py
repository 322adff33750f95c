import torch

from adapterkit.reference_models.flowgrpo.offload import take_turns


def test_only_the_module_called_last_holds_its_weights():
    modules, x = [torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)], torch.ones(8)
    expected = [module(x) for module in modules]
    take_turns(modules, "cpu")
    for turn in (0, 1, 1, 0):
        assert torch.equal(modules[turn](x), expected[turn])
        idle = modules[1 - turn].weight
        assert (idle.shape, idle.untyped_storage().nbytes()) == ((8, 8), 4)
