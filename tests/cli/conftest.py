import pytest

from tests.support.in_process import InProcess


@pytest.fixture
def sb(sb):
    return InProcess.like(sb)
