"""A tensor core in software. The names here are the public API; docs/api.md describes them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bittrue.base.errors import BittrueError as BittrueError
from bittrue.base.errors import BittrueWarning as BittrueWarning

if TYPE_CHECKING:
    from bittrue import cost as cost
    from bittrue import testing as testing
    from bittrue import wmma as wmma
    from bittrue.analysis.probe import probe as probe
    from bittrue.formats.elements import FloatFormat as FloatFormat
    from bittrue.formats.elements import IntFormat as IntFormat
    from bittrue.formats.schemes import Scheme as Scheme
    from bittrue.formats.tables import Codebook as Codebook
    from bittrue.formats.tables import LogFormat as LogFormat
    from bittrue.gemm.matmul import matmul as matmul
    from bittrue.gemm.scaled_mm import scaled_mm as scaled_mm
    from bittrue.hardware.arithmetic.datapath import Datapath as Datapath
    from bittrue.hardware.devices import datapath as datapath
    from bittrue.models.emulate import emulate as emulate
    from bittrue.models.sources import load as load
    from bittrue.nn.ops.attention import attention as attention
    from bittrue.nn.training.codebooks import attach_codebooks as attach_codebooks
    from bittrue.nn.training.health import Widen as Widen
    from bittrue.quant.casts import cast as cast
    from bittrue.quant.casts import decode as decode
    from bittrue.quant.casts import encode as encode
    from bittrue.quant.quantize import quantize as quantize
    from bittrue.quant.quantized import Quantized as Quantized
    from bittrue.quant.sparse import Sparse as Sparse
    from bittrue.quant.sparse import sparsify as sparsify
    from bittrue.report.health import write_health as write_health

# Loaded on first use, so that importing bittrue imports neither NumPy, LLVM nor torch.
_MODULES = ("cost", "testing", "wmma")
_HOMES = {
    "analysis.probe": ("probe",),
    "formats.elements": ("FloatFormat", "IntFormat"),
    "formats.schemes": ("Scheme",),
    "formats.tables": ("Codebook", "LogFormat"),
    "gemm.matmul": ("matmul",),
    "gemm.scaled_mm": ("scaled_mm",),
    "hardware.arithmetic.datapath": ("Datapath",),
    "hardware.devices": ("datapath",),
    "models.sources": ("load",),
    "nn.ops.attention": ("attention",),
    "nn.training.codebooks": ("attach_codebooks",),
    "models.emulate": ("emulate",),
    "nn.training.health": ("Widen",),
    "quant.casts": ("cast", "decode", "encode"),
    "quant.quantize": ("quantize",),
    "quant.quantized": ("Quantized",),
    "quant.sparse": ("Sparse", "sparsify"),
    "report.health": ("write_health",),
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"bittrue.{name}")
    for module, offered in _HOMES.items():
        if name in offered:
            globals()[name] = getattr(import_module(f"bittrue.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'bittrue' has no attribute {name!r}")


def __dir__() -> list[str]:
    return ["BittrueError", "BittrueWarning", *_MODULES, *(name for offered in _HOMES.values() for name in offered)]
