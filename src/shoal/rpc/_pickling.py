"""Pickles code by name where it has one, as torch does, and by value where it has none."""

import io
import marshal
import pickle
import sys
import types
from typing import Any

import cloudpickle

PROTOCOL = 5


class CodePickler(cloudpickle.Pickler):
    """Sends lambdas, closures and local classes whole.

    cloudpickle would also copy all that `__main__` defines, with its globals. Then a function would no longer
    see the callee's globals, and an instance would not be of the callee's class.
    """

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.FunctionType | type) and _has_name(obj):
            return NotImplemented
        if isinstance(obj, types.CodeType):  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, types.MethodType):
            name = getattr(obj, "__name__", "")
            if getattr(obj.__self__, name, None) == obj:
                return getattr, (obj.__self__, name)
        return super().reducer_override(obj)


def dumps(value: object) -> bytes:
    """A pickle that stands alone: tensors are copied into it, and RRefs are refused."""
    try:
        return pickle.dumps(value, PROTOCOL)
    except Exception:
        file = io.BytesIO()
        CodePickler(file, PROTOCOL).dump(value)
        return file.getvalue()


def _has_name(code: Any) -> bool:
    found = sys.modules.get(code.__module__)
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is code
