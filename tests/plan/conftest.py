import importlib.util

import pytest


@pytest.fixture(scope="session")
def libtpu():
    if not importlib.util.find_spec("libtpu"):
        pytest.skip("needs libtpu: pip install '.[tpu]', on Linux on x86-64")
