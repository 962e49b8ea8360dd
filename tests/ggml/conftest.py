import pytest

from benchmarks import native_ggml


@pytest.fixture(scope="session")
def native():
    """The module that drives real ggml."""
    try:
        native_ggml.library()
    except native_ggml.Unavailable as error:
        pytest.skip(f"needs real ggml: {error}")
    return native_ggml
