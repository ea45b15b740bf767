"""What the fork server imports once, so that no rank has to."""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.tensor.parallel  # noqa: F401

import shoal._regroup
import shoal._watch.watcher
import shoal.elastic
import shoal.rpc  # noqa: F401
