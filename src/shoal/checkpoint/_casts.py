"""Notices when a load into another dtype overflows, wraps or truncates values. Rounding a float is no loss."""

import logging
from collections.abc import Mapping

import torch

from shoal._core.snapshot import widen_bfloat16
from shoal._wording import printable
from shoal.checkpoint._tensors import is_dense_in_memory

_MOST_KEYS_SHOWN = 20
_COMPARABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_log = logging.getLogger("shoal")


class Casts:
    """Copies saved values into tensors of any dtype, and then warns once of all the keys that did not fit."""

    def __init__(self) -> None:
        self._lossy: dict[str, str] = {}

    def copy(self, key: str, target: torch.Tensor, values: torch.Tensor) -> None:
        """Mixed-precision training starts with bfloat16 into float32, so that is made fast."""
        widens = values.dtype is torch.bfloat16 and target.dtype is torch.float32
        if widens and values.shape == target.shape and is_dense_in_memory(values) and is_dense_in_memory(target):
            widen_bfloat16(target.data_ptr(), values.data_ptr(), target.numel())
        else:
            target.copy_(values)
            self.check(key, values, target.dtype)

    def check(self, key: str, values: torch.Tensor, dtype: torch.dtype) -> None:
        if values.dtype is not dtype and key not in self._lossy and values.numel() and not fits(values, dtype):
            self._lossy[key] = f"{values.dtype} to {dtype}"

    def warn(self) -> None:
        warn_of("values overflowed, wrapped or were cut off in a narrower dtype", self._lossy)


def warn_of(problem: str, keys: Mapping[str, str]) -> None:
    """Logs one warning for all the keys, each with its detail, if there are any."""
    shown = [f"{printable(key)} ({detail})" for key, detail in list(keys.items())[:_MOST_KEYS_SHOWN]]
    if shown:
        more = f" and {len(keys) - len(shown)} more keys" if len(keys) > len(shown) else ""
        _log.warning("%s: %s%s", problem, ", ".join(shown), more)


def fits(values: torch.Tensor, dtype: torch.dtype) -> bool:
    if values.is_complex():
        if not dtype.is_complex and values.imag.any():
            return False
        return fits(values.real, dtype.to_real()) and fits(values.imag, dtype.to_real())
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.equal(values.to(dtype).double(), values.double())
    limit = torch.finfo(dtype).max
    if values.is_floating_point() and torch.finfo(values.dtype).max <= limit:
        return True
    values = values if values.dtype in _COMPARABLE else values.double()
    low, high = map(float, torch.aminmax(values))
    if -limit <= low and high <= limit:
        return True
    return float(values.nan_to_num(0, 0, 0).abs().max()) <= limit  # what was infinite or NaN already does not count
