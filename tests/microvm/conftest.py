import os
import sys

import pytest


@pytest.fixture(scope="session")
def _images(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module", autouse=True)
def _own_state_and_our_python(_images):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(_images))
        patch.setenv("XDG_CACHE_HOME", str(_images / "cache"))
        patch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
        yield
