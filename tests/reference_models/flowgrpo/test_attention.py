from unittest.mock import patch

import torch

from adapterkit.reference_models.flowgrpo import attention


def test_attention_gets_one_gradient_layout_whatever_follows_it():
    strides = []

    def watched(*args):
        output = torch.nn.functional.scaled_dot_product_attention(*args)
        output.register_hook(lambda gradient: strides.append(gradient.stride()))
        return output

    x = torch.randn(2, 3, 5, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    gradients = []
    for attend in (watched, attention.attend):
        for extra in (0, 7):  # A single-stream block joins the attention's output with its MLP's.
            with patch.object(attention, "_attend", watched):
                tokens = attend(x, x, x).transpose(1, 2).flatten(2)
            joined = torch.cat([tokens, torch.ones(2, 5, extra)], dim=2)
            gradients += torch.autograd.grad(joined.square().sum(), x)
    assert strides[0] != strides[1] and strides[2] == strides[3]
    torch.testing.assert_close(gradients[2:], gradients[:2])
