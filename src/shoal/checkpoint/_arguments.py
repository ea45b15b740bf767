"""The arguments that `save` and `load` share with DCP's."""

from collections.abc import Mapping
from typing import Any

from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter

from shoal.checkpoint._dcp_plugins import Reader, Writer
from shoal.checkpoint._storage import Folder, Location, open_folder


def folder_from(
    checkpoint_id: Location | None, storage: Any, planner: None, options: Mapping[str, Any] | None
) -> Folder:
    """Where to save or load. Of a storage writer or reader only its place counts."""
    if planner is not None or type(storage) not in (type(None), Reader, Writer, FileSystemReader, FileSystemWriter):
        raise ValueError(
            "shoal.checkpoint plans and stores in its own way. For a planner or storage of yours, call "
            "torch.distributed.checkpoint, to which shoal.checkpoint.Writer and Reader can be passed."
        )
    if checkpoint_id is None and storage is not None:
        checkpoint_id = storage.checkpoint_id
    if checkpoint_id is None:
        raise ValueError("pass checkpoint_id: the path or URL of the checkpoint's folder")
    return open_folder(checkpoint_id, options or getattr(storage, "storage_options", None))
