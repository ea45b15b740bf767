"""What the ranks of these tests do."""

import os
import signal

import torch
import torch.distributed as dist

import shoal


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def until_lost(group=None):
    """Makes collective calls until one raises PeerLost, and returns that."""
    try:
        while True:
            dist.all_reduce(torch.zeros(1000), group=group)
    except shoal.PeerLost as error:
        return error


def who_is_here(name):
    """Each rank's name, in the order of the default group."""
    names = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    dist.all_gather(list(names.split(1)), torch.tensor([name]))
    return names.tolist()


def outcome_of_regroup(name):
    """Who is in the new world, or the error that says that this rank is not."""
    try:
        shoal.regroup()
    except shoal.PeerLost as error:
        return error
    return who_is_here(name)
