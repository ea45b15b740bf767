import pytest

from tests.launch.launchers import Launchers


@pytest.fixture
def launchers(tmp_path):
    started = Launchers(tmp_path)
    yield started
    started.close()
