import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests leave the user's cache alone, unless FOLDWISE_CACHE names one for them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOLDWISE_CACHE", os.environ.get("FOLDWISE_CACHE") or str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["reference", "cpu"])
def target(request):
    return request.param


@pytest.fixture(params=["cpu"])
def compiled_target(request):
    return request.param
