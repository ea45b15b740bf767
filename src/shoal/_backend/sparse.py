"""all_reduce of a sparse tensor: every rank gathers all entries, and adds them up in rank order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shoal._backend import arguments
from shoal._backend.arguments import ArgumentError
from shoal._backend.calls import Prepared
from shoal._backend.staging import Staging
from shoal._signature import Signature, Sparse
from shoal._torch import process_group as private

_ALIGNMENT = 16  # of the largest element


class SparseSum(Staging):
    """The ranks trade their numbers of entries, which blocks. The entries then travel as in all_gather."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], opts: Any, size: int, run: Callable[[Prepared], object]
    ) -> None:
        super().__init__()
        tensor, *others = self._tensors = tensors
        self._op = arguments.reduction(opts, tensor.dtype).op
        if self._op not in ("sum", "avg"):
            raise ArgumentError(f"a sparse all_reduce takes SUM or AVG, not {self._op.upper()}. Use a dense tensor.")
        self._tensor = tensor
        own = sum((other.detach().cpu() for other in others), tensor.detach().cpu()).coalesce()
        self._sparse_dim = own.sparse_dim()
        self._row_shape = own.values().shape[1:]
        sparse = Sparse(arguments.dtype_name(own.dtype), tuple(own.shape), self._sparse_dim, self._op)

        entries, counts = (
            torch.tensor([len(own.values())], device="cpu"),
            torch.empty(size, dtype=torch.int64, device="cpu"),
        )
        signature = Signature("sparse all_reduce", "int64", 8, (1,) * size, sparse=sparse)
        run((signature, (entries.data_ptr(), *(count.data_ptr() for count in counts))))
        self._counts: list[int] = counts.tolist()

        self._packs = [self._new_pack(count) for count in self._counts]
        self._own = self._new_pack(len(own.values()))
        for part, content in zip(
            self._unpack(self._own, len(own.values())), (own.indices(), own.values()), strict=True
        ):
            part.copy_(content)
        signature = Signature("sparse all_reduce", "uint8", 1, tuple(map(len, self._packs)), sparse=sparse)
        self.prepared: Prepared = signature, (self._own.data_ptr(), *(pack.data_ptr() for pack in self._packs))

    def inputs(self, outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return outputs

    def finish(self) -> None:
        tensor = self._tensor
        indices, values = zip(*map(self._unpack, self._packs, self._counts), strict=True)
        with torch.no_grad():
            # As for dense tensors, 16-bit floats are summed in float32.
            wide = torch.float32 if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype
            entries = torch.cat(indices, 1), torch.cat(values).to(wide)
            total = torch.sparse_coo_tensor(*entries, tensor.shape, device="cpu", check_invariants=False).coalesce()
            if self._op == "avg":
                total = total / len(self._packs)
            for target in self._tensors:
                private.replace_sparse(target, total.to(target.device, target.dtype))

    def _index_bytes(self, count: int) -> int:
        return -(-count * self._sparse_dim * 8 // _ALIGNMENT) * _ALIGNMENT

    def _new_pack(self, count: int) -> torch.Tensor:
        value_bytes = count * self._row_shape.numel() * self._tensor.itemsize
        return torch.zeros(self._index_bytes(count) + value_bytes, dtype=torch.uint8, device="cpu")

    def _unpack(self, pack: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        indices = pack[: count * self._sparse_dim * 8].view(torch.int64).view(self._sparse_dim, count)
        return indices, pack[self._index_bytes(count) :].view(self._tensor.dtype).view(count, *self._row_shape)
