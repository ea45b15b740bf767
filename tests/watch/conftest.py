from tests.faults.conftest import pytest_pyfunc_call  # noqa: F401
