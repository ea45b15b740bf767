"""The adapter between torch.distributed and `shoal._group`. Start reading at collectives.py.

collectives.py    the one set of calls                dispatch.py  starts a call's ops
backend.py        torch's Backend, a door to them     work.py      torch's Work
process_group.py  torch's ProcessGroup, a shortcut    future.py    its future
create.py         what torch calls for a new group    staging.py   copies of tensors that are not plain memory
forms.py          the ways to write each call         sparse.py    sparse all_reduce
arguments.py      checks a call's arguments           several.py   several tensors from each rank
calls.py          tensors as addresses                order.py     holds a call back until its turn
cpu_group.py      `shoal.cpu_group`                   reconfigure.py  new members for a group
entry.py          the native entry for usual calls    native_work.py  the work that it returns
"""
