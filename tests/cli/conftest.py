import pytest

from tests.support.in_process import AllInProcessSb


@pytest.fixture
def sb(sb):
    return AllInProcessSb(sb.folder, sb.env, sb.started)
