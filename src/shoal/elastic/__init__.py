"""Training that outlives ranks. docs/elastic.md is its manual.

_run.py        calls `train` in each world, and regroups in between
_roll_call.py  what the ranks of a new world decide before they train (no I/O)
_job.py        `Job`: the restore, and what happens between two steps
_batches.py    the order of the samples
_tracker.py    flattens the state at each step, and notices changes to it
_layout.py     who sends which tensors to whom (no I/O)
_copies.py     the copies in memory: takes them and sends them
_recall.py     loads a state from the copies
_disk.py       the Manager's part, and SIGTERM
"""

from shoal.elastic._job import Job
from shoal.elastic._run import run

__all__ = ["Job", "run"]
