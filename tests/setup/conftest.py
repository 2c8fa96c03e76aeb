import pytest

from made_user import User


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)


@pytest.fixture(params=[[], ["--without", "namespaces"]], ids=["namespaces", "without"])
def column(request):
    return request.param
