import gc

import pytest

from tests.support.in_process import InProcessSb


@pytest.fixture
def sb(sb):
    """These tests are about what the ranks do. tests/cli and tests/runner start the real command."""
    return InProcessSb(sb.folder, sb.env, sb.started)


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Benchmarks collect garbage between models, and would walk through all of torch each time."""
    gc.freeze()
    yield
    gc.unfreeze()
