import os

import pytest

from tests.cuda.emulator import gpu_or_emulator
from tests.cuda.emulator.isolation import separate_allocations


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests leave the user's cache alone, unless FOLDWISE_CACHE names one for them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOLDWISE_CACHE", os.environ.get("FOLDWISE_CACHE") or str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["reference", "cpu"])
def target(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.external)])
def compiled_target(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else request.param


@pytest.fixture
def cuda_with_arena():
    """The "cuda" target, on a GPU if there is one and otherwise on the emulator."""
    with gpu_or_emulator():
        yield "cuda"


@pytest.fixture
def cuda(cuda_with_arena):
    """The same, with each tensor in an allocation of its own, so that an overrun of any is caught."""
    with separate_allocations():
        yield "cuda"
