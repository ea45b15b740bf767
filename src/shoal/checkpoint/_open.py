"""Picks the reader for a checkpoint that has been found."""

from shoal.checkpoint._dcp_parts import DcpPartsSource
from shoal.checkpoint._find import Checkpoint
from shoal.checkpoint._hugging_face import Weights
from shoal.checkpoint._safetensors_source import SafetensorsSource
from shoal.checkpoint._source import ShoalSource, Source
from shoal.checkpoint._storage import Folder


def open_source(folder: Folder, found: Checkpoint, allow_pickle: bool) -> Source:
    if isinstance(found, Weights):
        return SafetensorsSource(folder, found, allow_pickle)
    if found.by_dcp:
        return DcpPartsSource(folder, found.content, allow_pickle)
    return ShoalSource(folder, found.manifest(folder), allow_pickle)
