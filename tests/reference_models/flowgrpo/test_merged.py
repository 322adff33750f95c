import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from adapterkit.reference_models.flowgrpo.lora import Lora
from adapterkit.reference_models.flowgrpo.merged import merge, round_without_bias, rounding_noise


def test_merged_layers_train_as_pefts_do():
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Tanh(), torch.nn.Linear(5, 4, bias=False))
    inject_adapter_in_model(LoraConfig(r=2, lora_alpha=6, target_modules=["0", "2"], init_lora_weights=False), plain)
    merged, x, seen = copy.deepcopy(plain), torch.randn(3, 7, 6), []
    for module in (plain, merged):
        lora = Lora(module, learning_rate=0.1)
        if module is merged:
            merge(lora)
        for _ in range(2):
            lora.optimizer.zero_grad()
            module(x).square().sum().backward()
            lora.optimizer.step()
        with lora.disabled():
            base = module(x)
        seen.append((module(x), base, [weight.grad for weight in lora.parameters.values()]))
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)


def test_bf16_keeps_an_update_far_below_its_spacing():
    generator = torch.Generator().manual_seed(0)
    base = torch.empty(512, 512).uniform_(1, 2, generator=generator).bfloat16().float()
    base[::2] *= -1
    update = torch.randn(512, 512, generator=generator) * 2**-7 / 20
    noise = rounding_noise(base.shape, base.device)

    def kept(rounded):
        return ((rounded - base) * update).sum() / update.square().sum()

    assert kept((base + update).bfloat16()) < 0.01
    assert kept(round_without_bias(base + update, noise)) == pytest.approx(1, abs=0.05)
    assert torch.equal(round_without_bias(base, noise).float(), base)
