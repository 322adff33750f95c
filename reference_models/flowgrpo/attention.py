"""Keep cuDNN attention's gradients right.

torch 2.11 reuses cuDNN's backward plan for every call with the same query, key and value layout, whatever the layout
of the incoming gradient. Where two kinds of block hand that back with other strides, one reads the wrong memory.
"""

from typing import Any

import torch

_attend = torch.nn.functional.scaled_dot_product_attention


def fix_gradient_layout() -> None:
    """From now on, every attention call in this process gets its gradient in one layout."""
    torch.nn.functional.scaled_dot_product_attention = attend


def attend(*args: Any, **kwargs: Any) -> Any:
    output = _attend(*args, **kwargs)
    if output.requires_grad and output.ndim == 4:
        return _DenseGradient.apply(output)  # type: ignore[no-untyped-call]
    return output


class _DenseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor) -> torch.Tensor:
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        # Tokens before heads is how an output projection leaves it, so that most blocks copy nothing.
        return gradient.transpose(1, 2).contiguous().transpose(1, 2)
