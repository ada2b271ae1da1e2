import contextlib

import pytest

from tests.launch.sandbox import Sandbox


@pytest.fixture
def sandbox(tmp_path):
    with contextlib.closing(Sandbox(tmp_path)) as made:
        yield made
