"""AMD's matrix instructions. None is captured here: all follow MMA-Sim."""

from typing import Any

from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.hardware.datapath import PUBLISHED, Datapath
from bittrue.hardware.instructions import Instruction

_KNOWN = PUBLISHED, "MMA-Sim [1][2]"


def _mfma(shapes: str, types: tuple[Format, ...], **fields: Any) -> Instruction:
    ks = {shape: int(shape.removesuffix("1k").split("x")[2].removesuffix("bf16")) for shape in shapes.split()}
    return Instruction("mfma", ks, types, Datapath((types[0], types[0]), **fields), _KNOWN)


_FP32 = _mfma("16x16x4 32x32x2 32x32x1 16x16x1 4x4x1", (el.FP32,), kind="fma", terms=4)
_FP64 = _mfma("16x16x4 4x4x4", (el.FP64,), kind="fma", terms=4, accumulate=el.FP64)
_INT8 = _mfma("16x16x16 32x32x8", (el.INT8,), kind="integer", terms=16, accumulate=el.INT32)

CDNA1 = [_FP32, _INT8]
CDNA2 = [_FP32, _FP64, _INT8]
CDNA3 = [_FP32, _FP64]
