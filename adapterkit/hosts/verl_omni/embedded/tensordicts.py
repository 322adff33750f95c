"""Put plain Python values into a TensorDict and take them out again.

A list holds one value per sample; anything else is shared by the batch. As in verl, misuse is an `AssertionError`.
"""

from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict


def _per_sample(values: Any) -> NonTensorStack:
    return NonTensorStack.from_list([NonTensorData(value) for value in values])


def _plain(entry: Any) -> Any:
    if isinstance(entry, NonTensorStack):
        return entry.tolist()
    assert isinstance(entry, torch.Tensor | NonTensorData), f"cannot unwrap a {type(entry).__name__}"
    return unwrap_non_tensor_data(entry)


def _store(tensor_dict: TensorDict, key: str, entry: Any) -> None:
    assert isinstance(tensor_dict, TensorDict), f"expected a TensorDict, got a {type(tensor_dict).__name__}"
    tensor_dict[key] = entry


def assign_non_tensor_data(tensor_dict: TensorDict, key: str, val: Any) -> None:
    _store(tensor_dict, key, NonTensorData(val))


def assign_non_tensor_stack(tensor_dict: TensorDict, key: str, val: list[Any]) -> None:
    _store(tensor_dict, key, _per_sample(val))


def assign_non_tensor(tensor_dict: TensorDict, **kwargs: Any) -> TensorDict:
    for key, value in kwargs.items():
        if not isinstance(value, NonTensorData | NonTensorStack):
            value = _per_sample(value) if isinstance(value, list) else NonTensorData(value)
        _store(tensor_dict, key, value)
    return tensor_dict


def unwrap_non_tensor_data(data: Any) -> Any:
    return data.data if isinstance(data, NonTensorData) else data


def get_non_tensor_data(data: TensorDict, key: str, default: Any) -> Any:
    """Unwraps a shared value only: per-sample values come back as their `NonTensorStack`."""
    return unwrap_non_tensor_data(data.get(key, default))


def get(tensordict: TensorDict, key: str, default: Any = None) -> Any:
    return _plain(tensordict.get(key)) if key in tensordict else default


def pop(tensordict: TensorDict, key: str, default: Any = None) -> Any:
    return _plain(tensordict.pop(key)) if key in tensordict else default


def get_tensordict(tensor_dict: dict[str, Any], non_tensor_dict: dict[str, Any] | None = None) -> TensorDict:
    """A batch of the per-sample columns in `tensor_dict` and the shared values in `non_tensor_dict`."""
    entries = {}
    for key, column in tensor_dict.items():
        if isinstance(column, list | np.ndarray):
            assert not any(isinstance(value, torch.Tensor) for value in column), f"{key} is a list of tensors"
            column = _per_sample(column)
        assert isinstance(column, torch.Tensor | NonTensorStack), f"{key} is a {type(column).__name__}, not a column"
        entries[key] = column
    lengths = {key: column.shape[0] for key, column in entries.items()}
    batch_size = set(lengths.values())
    assert len(batch_size) <= 1, f"the columns differ in batch size: {lengths}"
    for key, value in (non_tensor_dict or {}).items():
        assert key not in entries, f"{key} is both a column and a shared value"
        entries[key] = NonTensorData(value)
    return TensorDict(entries, batch_size=list(batch_size))
