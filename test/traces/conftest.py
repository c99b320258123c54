import pytest
from restarts import Program


@pytest.fixture
def program(tmp_path, device):
    return lambda source: Program(tmp_path, source, device)
