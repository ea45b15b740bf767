"""Learns which exception ends a child of multiprocessing, on a Python that drops it before any exit hook runs.

No `sys.excepthook` is called there, and the child's target may be running before shoal is imported, so it cannot be
wrapped. `sys.monitoring` can follow the one function that catches the exception, at no cost to any other code.
"""

import sys
from collections.abc import Callable

_TOOL = "shoal"
_TOOL_IDS = (4, 3, 5, 2, 1, 0)  # the first two are reserved for no kind of tool


def watch(on_handling: Callable[[], None]) -> None:
    """Call it in the child. `on_handling` runs at each line after the target, and may read `sys.exception()`."""
    if sys.version_info >= (3, 12):  # 3.11 still has the exception when it runs the finalizers
        from multiprocessing.process import BaseProcess

        monitoring = sys.monitoring
        for tool in _TOOL_IDS:
            if monitoring.get_tool(tool) is None:
                monitoring.use_tool_id(tool, _TOOL)
            if monitoring.get_tool(tool) == _TOOL:
                monitoring.register_callback(tool, monitoring.events.LINE, lambda *_: on_handling())
                monitoring.set_local_events(tool, vars(BaseProcess)["_bootstrap"].__code__, monitoring.events.LINE)
                return
