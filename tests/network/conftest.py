import contextlib

import pytest

from network.world import World

KINDS = {"namespaces": [], "plain": ["--without", "namespaces"]}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield World(tmp_path_factory.mktemp("net"), stack)


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    """The flags for one kind of host."""
    return KINDS[request.param]
