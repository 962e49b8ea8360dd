"""Schedules a kernel and has TVM turn it into CUDA source."""

import tvm

from foldwise.compiler.codegen.cuda import cuda_source
from foldwise.compiler.errors import UnsupportedError
from foldwise.compiler.kernels import Kernel
from foldwise.compiler.kernels.compiled import CompiledKernel, Knobs
from foldwise.schedules.backend import Listing
from foldwise.schedules.cuda.device import Device
from foldwise.schedules.cuda.plan import CudaPlan
from foldwise.schedules.cuda.rules import RULES
from foldwise.schedules.plan import write_schedule


def compile_kernel(kernel: Kernel, device: Device, symbol: str, knobs: Knobs) -> CompiledKernel:
    plan = write_schedule(CudaPlan(kernel, device, symbol, knobs), RULES)
    return plan.compiled(cuda_source(plan.functions, device.architecture).encode())


def list_kernel(kernel: Kernel, device: Device, knobs: Knobs, stage: Listing) -> str:
    if stage == "asm":
        raise UnsupportedError("CUDA kernels are assembled only when a GPU loads them", hint='dump after "source"')
    functions = write_schedule(CudaPlan(kernel, device, "kernel", knobs), RULES).functions
    return str(tvm.IRModule(functions).script()) if stage == "tir" else cuda_source(functions, device.architecture)
