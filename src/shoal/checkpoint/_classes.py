"""Records the class of a container or tensor by name, and rebuilds an instance without running pickled code.

A class is looked up among those that the program has defined already: nothing is imported, and no constructor of
the program's own runs.
"""

import collections
import contextlib
import copy
import inspect
import logging
import math
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shoal._errors import Error
from shoal._torch import checkpoint as internals
from shoal._wording import printable

# A class's name, and the instance's attributes as [name, value] pairs, or None if they are not simple enough.
Description = list[Any]

_PLAIN = (dict, list, tuple, torch.Tensor)
_BASES = (collections.OrderedDict, collections.defaultdict, dict, collections.UserDict, list, tuple, torch.Tensor)
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, set, dict, tuple, collections.Counter)}
_OWN_DICT = "__dict__"  # as an attribute's name: the dict is its own `__dict__`, so that its items are attributes

_log = logging.getLogger("shoal")


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def find(name: str, base: type, template: Any = None) -> type | None:
    """The subclass of `base` with this name. The template's own class counts even if it has moved to another module."""
    module, _, qualified = name.partition(":")
    if isinstance(template, base) and type(template).__qualname__ == qualified:
        return type(template)
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, base):
        return found
    waiting = [base]  # it may be defined inside a function
    while waiting:
        kind = waiting.pop()
        if kind.__qualname__ == qualified and kind.__module__ == module:
            return kind
        waiting += type.__subclasses__(kind)
    return None


def require(name: str, base: type, key: str, template: Any = None) -> type:
    if kind := find(name, base, template):
        return kind
    raise Error(f"key {key!r} needs the class {name!r}, which this program has not defined. Import it before the load.")


def attributes_of(instance: Any) -> dict[str, Any]:
    """What an instance holds in its `__dict__` and its slots."""
    state = object.__getstate__(instance)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})  # type: ignore[call-overload]


def set_attributes(instance: Any, attributes: Mapping[str, Any]) -> None:
    """Sets them directly, past any property or `__setattr__`."""
    for name, value in attributes.items():
        slot = inspect.getattr_static(type(instance), name, None)
        if isinstance(slot, types.MemberDescriptorType):
            slot.__set__(instance, value)
        else:
            vars(instance)[name] = value


def describe(node: Any) -> Description | None:
    """None for a dict, list, tuple or tensor of no subclass."""
    kind = type(node)
    if kind in _PLAIN:
        return None
    attributes: dict[str, Any] = {_OWN_DICT: True} if _is_own_dict(node) else attributes_of(node)
    attributes.pop("_metadata", None)  # the versions on a module's `state_dict`
    if isinstance(node, collections.UserDict):
        del attributes["data"]
    if isinstance(node, collections.defaultdict) and node.default_factory:
        known = node.default_factory in _FACTORIES.values()
        attributes["default_factory"] = node.default_factory.__name__ if known else node.default_factory
    if isinstance(node, nn.Parameter):
        attributes = {"requires_grad": node.requires_grad} | ({} if kind is nn.Parameter else attributes)
    simple = all(map(_is_simple, attributes.values()))
    return [name_of(kind), [list(pair) for pair in attributes.items()] if simple else None]


def _is_own_dict(node: Any) -> bool:
    return isinstance(node, dict) and type(node).__dictoffset__ != 0 and vars(node) is node


def _is_simple(value: Any) -> bool:
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


class Restorer:
    """Gives loaded values their classes back. Use one for a single load: it remembers classes and warnings."""

    def __init__(self) -> None:
        self._found: dict[str, type | None] = {}
        self._warned: set[str] = set()

    def restore(self, content: Any, description: Description | None, template: Any, key: str | None) -> Any:
        """`content` is a dict, list, tuple or tensor. `template` is what the state holds in its place now."""
        if description is None:
            return like(template, content)
        name, attributes = description
        if name_of(type(template)) == name:
            kind: type | None = type(template)
        elif (kind := self._found.get(name)) is None and name not in self._found:
            kind = self._found[name] = find(name, object)
        if kind is not None and attributes is not None:
            with contextlib.suppress(TypeError, KeyError):
                return _instance(kind, content, dict(attributes))
        result = like(template, content)
        if type(result) is not kind and name not in self._warned:
            self._warned.add(name)
            _log.warning(
                "key %r was saved as a %s, but loads as a %s. Import that class, or put one of it in the state.",
                key,
                printable(name),
                type(result).__name__,
            )
        return result


def _instance(kind: Any, content: Any, attributes: dict[str, Any]) -> Any:
    """Raises TypeError if the class cannot hold this content."""
    if kind is types.MappingProxyType:
        return kind(content)
    base: Any = next((base for base in _BASES if issubclass(kind, base)), type(None))
    if not issubclass(type(content), dict if issubclass(base, Mapping) else base):
        raise TypeError
    result: Any
    if base is torch.Tensor:
        result = internals.as_subclass(content, kind, attributes.pop("requires_grad", False) is True)
    elif base is tuple:
        if len(getattr(kind, "_fields", content)) != len(content):
            raise TypeError
        result = kind(content) if hasattr(kind, "n_sequence_fields") else tuple.__new__(kind, content)
    elif base is list:
        result = list.__new__(kind)
        list.extend(result, content)
    elif base is collections.UserDict:
        result, attributes["data"] = object.__new__(kind), content
    else:
        result = base.__new__(kind)
        for name, value in content.items():
            base.__setitem__(result, name, value)
    if base is collections.defaultdict and "default_factory" in attributes:
        attributes["default_factory"] = _FACTORIES[attributes["default_factory"]]
    if attributes.pop(_OWN_DICT, False):
        result.__dict__ = result
    set_attributes(result, attributes)
    return result


def like(template: Any, content: Any) -> Any:
    """A plain dict, list or tuple as an instance of the template's class, if that is one of its kind."""
    kind: Any = type(template)
    if kind is type(content) or type(content) not in (dict, list, tuple):
        return content
    if isinstance(content, tuple):
        with contextlib.suppress(TypeError):
            return _instance(kind, content, {}) if hasattr(kind, "_fields") else content
    elif isinstance(content, dict) and isinstance(template, Mapping):
        if _is_own_dict(template):
            return _instance(kind, content, {_OWN_DICT: True})
        if isinstance(template, dict | collections.UserDict):
            with contextlib.suppress(TypeError):  # it may be immutable
                result = copy.copy(template)  # keeps a defaultdict's factory, and the `_metadata` of a `state_dict`
                result.clear()
                for name, value in content.items():
                    result[name] = value
                return result
        with contextlib.suppress(TypeError):
            return kind(content)
    return content
