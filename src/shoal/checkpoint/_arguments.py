"""The arguments that `save` and `load` share with DCP's."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch.distributed import checkpoint as dcp

from shoal.checkpoint import _export
from shoal.checkpoint._dcp_plugins import Reader, Writer
from shoal.checkpoint._storage import Folder, Location, open_folder

# Exact types: a subclass may read or write in its own way, as DCP's dequantizing reader does.
_HUGGING_FACE = (dcp.HuggingFaceStorageReader, dcp.HuggingFaceStorageWriter)
_STORAGES = (type(None), Reader, Writer, dcp.FileSystemReader, dcp.FileSystemWriter, *_HUGGING_FACE)
_STAGING = "shoal-staging"


def folder_from(
    checkpoint_id: Location | None, storage: Any, planner: None, options: Mapping[str, Any] | None
) -> Folder:
    """Where to save or load. Only the path of a storage writer or reader is used, not its other settings."""
    if planner is not None or type(storage) not in _STORAGES:
        raise ValueError(
            "shoal.checkpoint plans and stores in its own way. For a planner or storage of yours, call "
            "torch.distributed.checkpoint, to which shoal.checkpoint.Writer and Reader can be passed."
        )
    if checkpoint_id is None and storage is not None:
        # A Hugging Face writer that consolidates has turned its own path into that of a subfolder.
        checkpoint_id = getattr(storage, "consolidated_output_path", None) or storage.checkpoint_id
    if checkpoint_id is None:
        raise ValueError("pass checkpoint_id: the path or URL of the checkpoint's folder")
    return open_folder(checkpoint_id, options or getattr(storage, "storage_options", None))


def is_hugging_face(storage: Any) -> bool:
    return type(storage) in _HUGGING_FACE


def destination_from(
    checkpoint_id: Location | None, storage: Any, planner: None, options: Mapping[str, Any] | None
) -> tuple[Folder, Callable[[], None] | None]:
    """The folder to save to, and a step for one rank to take after the commit, if there is one.

    A Hugging Face folder holds whole tensors. So the ranks save their parts to a subfolder, and that step merges them.
    """
    folder = folder_from(checkpoint_id, storage, planner, options)
    if not is_hugging_face(storage):
        return folder, None
    staging = folder.child(_STAGING)
    return staging, functools.partial(_export.publish, staging, folder)
