import pytest

from tests.support import simdev


@pytest.fixture(autouse=True)
def fresh_device():
    simdev.reset()
