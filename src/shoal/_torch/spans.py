"""Shows a call in torch.profiler as gloo's calls are shown: with its shapes, and as asynchronous."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


class Span:
    """torch takes a span for asynchronous only if another thread ends it, which `elsewhere` must see to.

    Any other span would become the parent of all that its thread does meanwhile.
    """

    def __init__(self, name: str, inputs: Sequence[torch.Tensor], elsewhere: Callable[..., Any]) -> None:
        self._elsewhere = elsewhere
        self._ended: torch.futures.Future = torch.futures.Future()
        self._record = torch.autograd._record_function_with_args_enter(name, *inputs)
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(self._record, self._ended)

    def end(self) -> None:
        self._elsewhere(self._ended.set_result, None)
