"""The adapter between torch.distributed and `shoal._group`. Start reading at process_group.py.

process_group.py  the calls that torch makes          dispatch.py  starts a call's ops
base.py           the rest of torch's ProcessGroup    work.py      torch's Work
create.py         what torch calls for a new group    future.py    its future
arguments.py      checks a call's arguments           staging.py   copies of tensors that are not plain memory
calls.py          tensors as addresses                sparse.py    sparse all_reduce
cpu_group.py      `shoal.cpu_group`
"""
