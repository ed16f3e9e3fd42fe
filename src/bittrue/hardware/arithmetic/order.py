"""The record that says in which order a GEMM adds along K."""

from dataclasses import dataclass

from bittrue.base import names
from bittrue.base.errors import BittrueError, check_count
from bittrue.hardware.gpus import Library

_BACKENDS = "auto", "cpu", "triton", "reference"
_PLAIN = Library(split_tile=64)  # the usual k tile of cuBLAS's 16-bit kernels


@dataclass(frozen=True)
class Order:
    promote_every: int | None = None
    split_k: int = 1
    combine: str = "serial"
    library: Library = _PLAIN  # says how split-K deals out k
    backend: str = "auto"

    def __post_init__(self) -> None:
        check_count("split_k", self.split_k, 1, 4096)
        if self.promote_every is not None:
            check_count("promote_every", self.promote_every, 1, 1 << 40)
        object.__setattr__(self, "combine", names.choose("combine", self.combine, ("serial", "pairwise")))
        object.__setattr__(self, "backend", names.choose("backend", self.backend, _BACKENDS))

    def stays_on_device(self, ideal: bool) -> bool:
        """Whether operands that are on a GPU are worked on there."""
        if ideal and self.backend == "triton":
            raise BittrueError("gpu='ideal' is the host's float32 matmul, which needs no backend; name a GPU.")
        return self.backend in ("auto", "triton")
