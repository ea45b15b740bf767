"""Runs the tests that are marked with `trials.waits` side by side, the longest first."""

from concurrent.futures import ThreadPoolExecutor

import _pytest.runner
import pytest

_AT_ONCE = {"faults": 14, "watch": 11, "gpu": 4}
_started = {}

# pytest takes PYTEST_CURRENT_TEST out of os.environ after each test, which breaks a copy that another thread is making.
pytest.MonkeyPatch().setattr(_pytest.runner, "_update_current_test_var", lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if _seconds(pyfuncitem) is None:
        return None
    if pyfuncitem not in _started:
        pool = ThreadPoolExecutor(_AT_ONCE["gpu" if _batch(pyfuncitem)[1] else pyfuncitem.path.parent.name])
        pyfuncitem.config.add_cleanup(lambda: pool.shutdown(cancel_futures=True))
        items = [item for item in pyfuncitem.session.items if _seconds(item) is not None]
        items = [item for item in items if _batch(item) == _batch(pyfuncitem)]
        for item in sorted(items, key=_seconds, reverse=True):
            _started[item] = pool.submit(item.obj, **(item.callspec.params if hasattr(item, "callspec") else {}))
    _started[pyfuncitem].result()
    return True


def _batch(item):
    """Another folder's tests may belong to another process, and those for a GPU may be skipped."""
    return item.path.parent, bool(item.get_closest_marker("gpu"))


def _seconds(item):
    return getattr(getattr(item, "obj", None), "waits_s", None)
