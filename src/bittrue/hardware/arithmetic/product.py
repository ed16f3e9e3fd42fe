"""What a back end is asked to compute. The reference and the kernels both take this record."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from bittrue.formats.elements import Format
from bittrue.hardware.arithmetic.datapath import Datapath

Array = Any  # on the host or on a GPU: the records import no array library


@dataclass(frozen=True)
class Operand:
    """A stack of matrices, each row one side of a dot product: A as it stands, and B transposed."""

    codes: Array  # [matrices, rows, k], unsigned; if `packed`, each row is a little-endian stream of bits
    fmt: Format
    k: int
    packed: bool = False
    block_scales: Array | None = None  # [matrices, rows, blocks], codes that the instruction applies
    positions: Array | None = None  # [matrices, rows, k], for a sparse A: each stored element's place in its group
    chain_scales: Array | None = None  # [matrices, rows, chains], float32 factors applied on promotion

    def mapped(self, change: Callable[[Array], Array]) -> "Operand":
        """A copy with each of its arrays changed."""
        arrays = {name: getattr(self, name) for name in ("codes", "block_scales", "positions", "chain_scales")}
        return replace(self, **{name: change(x) for name, x in arrays.items() if x is not None})


@dataclass(frozen=True)
class Product:
    a: Operand
    b: Operand
    a_index: Array  # for each matrix of the result, which matrix of A
    b_index: Array
    datapath: Datapath
    c: Array | None = None  # [matrices, m, n], in the result's dtype
    c_emin: int = -126  # of the type that c came in
    promote_every: int | None = None

    def mapped(self, change: Callable[[Array], Array]) -> "Product":
        """A copy with the operands' arrays and c changed."""
        c = None if self.c is None else change(self.c)
        return replace(self, a=self.a.mapped(change), b=self.b.mapped(change), c=c)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.a_index), self.a.codes.shape[1], self.b.codes.shape[1]

    @property
    def dtype(self) -> str:
        """What the result is held in. An fp16 accumulator's values come as float32."""
        accumulate = self.datapath.accumulate.name
        return "float32" if self.promote_every else {"fp64": "float64", "int32": "int32"}.get(accumulate, "float32")
