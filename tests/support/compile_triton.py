"""Compile, for the GPU whose sm number is given, each kernel that some calls launch, and print its name."""

import re
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import bittrue as bt
from bittrue.kernels import device
from bittrue.kernels.resident import Resident
from bittrue.kernels.triton import elementwise, launch, matmul, panels

target = GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_only(kernel, programs, *arguments, **given):
    backend, given = make_backend(target), given | launch.OPTIONS
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *specialised = kernel._pack_args(backend, given, *bind(*arguments, **given))
    built = triton.compile(ASTSource(kernel, *specialised), target, vars(options)).asm
    assert built["cubin"]
    # No subnormal is flushed, and no add or multiply is left without a rounding, which would let ptxas fuse it.
    assert not re.search(r"\.ftz|\b(add|sub|mul)\.f(32|64)\b", built["ptx"])
    print(kernel.__name__)


elementwise.launch = matmul.launch = panels.launch = compile_only
matmul.processors, device.obstacle = lambda _: (target.arch, 0), lambda _: None

a = np.ones((64, 256), np.float32)
resident = Resident(torch.from_numpy(a), a.dtype)
bt.matmul(a, a.T, gpu="b200", inputs="nvfp4", backend="triton")
bt.matmul(a[:2], a.T, gpu="h100", inputs="fp8_group", backend="triton")
bt.cast(resident, "e4m3", rounding="stochastic")
if target.arch == 90:
    bt.matmul(a, a.T, gpu="h100", inputs="fp16", backend="triton")
    bt.matmul(bt.sparsify(a[:2], "mxfp6", prune=True), a.T, gpu="b200", inputs="mxfp6", backend="triton")
    bt.matmul(a[:2], a.T, gpu="h100", inputs="e4m3", accumulate="fp16", instruction="mma", backend="triton")
    for inputs in ("mxfp4", "int8", "fp32"):
        bt.matmul(a[:2], a.T, gpu="b200", inputs=inputs, backend="triton")
    for scheme in ("mxfp6", "nf4"):
        bt.quantize(a, scheme).beside(resident).dequantize()
    for scheme in ("fp8", "int4"):
        bt.quantize(resident, scheme)
