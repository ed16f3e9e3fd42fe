"""A tensor core in software. The names here are the public API; docs/api.md describes them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bittrue.errors import BittrueError, BittrueWarning

if TYPE_CHECKING:
    from bittrue.formats.elements import FloatFormat, IntFormat
    from bittrue.formats.schemes import Scheme
    from bittrue.gemm.matmul import matmul
    from bittrue.gemm.scaled_mm import scaled_mm
    from bittrue.hardware.datapath import Datapath
    from bittrue.hardware.lookup import datapath
    from bittrue.nn.emulate import emulate
    from bittrue.quant.casts import cast, decode, encode
    from bittrue.quant.quantize import quantize
    from bittrue.quant.quantized import Quantized

__all__ = [
    "BittrueError",
    "BittrueWarning",
    "Datapath",
    "FloatFormat",
    "IntFormat",
    "Quantized",
    "Scheme",
    "cast",
    "datapath",
    "decode",
    "emulate",
    "encode",
    "matmul",
    "quantize",
    "scaled_mm",
]

# Loaded on first use, so that importing bittrue imports neither NumPy, LLVM nor torch.
_HOMES = {
    "formats.elements": ("FloatFormat", "IntFormat"),
    "formats.schemes": ("Scheme",),
    "gemm.matmul": ("matmul",),
    "gemm.scaled_mm": ("scaled_mm",),
    "hardware.datapath": ("Datapath",),
    "hardware.lookup": ("datapath",),
    "nn.emulate": ("emulate",),
    "quant.casts": ("cast", "decode", "encode"),
    "quant.quantize": ("quantize",),
    "quant.quantized": ("Quantized",),
}


def __getattr__(name: str) -> Any:
    for module, offered in _HOMES.items():
        if name in offered:
            globals()[name] = getattr(import_module(f"bittrue.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'bittrue' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
