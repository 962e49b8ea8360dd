"""The GPU, through NVIDIA's driver API.

All work goes to the first visible GPU, in its primary context and its default stream. PyTorch and CuPy use the same
two unless told otherwise, so their pointers are valid here and their work is ordered with ours.
"""

import importlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from foldwise.compiler.errors import Error, UnsupportedError

DEVICE_NUMBER = 0
STREAM = 1
"""The legacy default stream, both to the driver and in DLPack."""
INSTALL_HINT = "install the extra: pip install 'foldwise[cuda]'"

_OLDEST_DRIVER = 13000
_NO_GPU_HINT = 'use target="cpu" here; compiling and dumping for "cuda:sm_80" or "cuda:sm_90" need no GPU'


def bindings(name: str) -> Any:
    """A module of NVIDIA's `cuda.bindings`."""
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError:
        raise UnsupportedError(
            "running on CUDA needs an NVIDIA GPU and the package cuda-bindings, which is not installed",
            hint=INSTALL_HINT,
        ) from None


class Device:
    def __init__(self) -> None:
        self.api = api = bindings("driver")
        try:
            (status,) = api.cuInit(0)
        except RuntimeError:
            message = "running on CUDA needs an NVIDIA GPU and its driver, but libcuda.so.1 was not found"
            raise UnsupportedError(message, hint=_NO_GPU_HINT) from None
        if status:
            message = f"running on CUDA needs an NVIDIA GPU, but the driver can use none ({status.name})"
            raise UnsupportedError(message, hint=_NO_GPU_HINT)
        if (version := self.call(api.cuDriverGetVersion)) < _OLDEST_DRIVER:
            found = f"{version // 1000}.{version % 1000 // 10}"
            raise UnsupportedError(f"running on CUDA needs a driver for CUDA 13, but this one is for CUDA {found}")
        self._handle = self.call(api.cuDeviceGet, DEVICE_NUMBER)
        self._context = self.call(api.cuDevicePrimaryCtxRetain, self._handle)
        self.name: str = self.call(api.cuDeviceGetName, 256, self._handle).partition(b"\0")[0].decode()
        major, minor = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.architecture = f"sm_{major}{minor}"
        self.most_shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Gives the result of one of `api`'s functions, if it has one, and raises its failure."""
        status, *results = function(*arguments)
        if status:
            _, reason = self.api.cuGetErrorString(status)
            raise Error(f"CUDA's {function.__name__} failed with {status.name}: {(reason or b'').decode()}")
        return results[0] if results else None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Most calls need the context to be this thread's. Whatever context the thread had is put back."""
        self.call(self.api.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            self.api.cuCtxPopCurrent()

    def release_with(self, owner: object, release: Callable[..., Any], handle: Any) -> None:
        """Call `release(handle)` once `owner` is gone. At exit the driver frees everything itself."""
        weakref.finalize(owner, self._release, release, handle).atexit = False

    def _release(self, release: Callable[..., Any], handle: Any) -> None:
        with suppress(Error), self.current():  # after a kernel's fault every call fails, and that has been reported
            release(handle)

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call(self.api.cuDeviceGetAttribute, attribute, self._handle))


@cache
def device() -> Device:
    return Device()


def device_architecture() -> str:
    """Such as "sm_90". Without a GPU, the error says what is missing."""
    return device().architecture
