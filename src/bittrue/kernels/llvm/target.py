"""The CPU that kernels are built for."""

import os
from dataclasses import dataclass
from functools import cache, cached_property

import llvmlite.binding as llvm

from bittrue.base import names

_AVX2 = ("avx", "avx2", "f16c", "fma", "ssse3", "sse4.1")


@dataclass(frozen=True, eq=False)
class Target:
    triple: str
    cpu: str
    features: tuple[str, ...]

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @cached_property
    def lanes(self) -> int:
        """32-bit lanes in a register."""
        return 16 if "avx512bw" in self.features else 8 if "avx2" in self.features else 4

    @property
    def halves(self) -> bool:
        """Whether it has instructions that convert FP16."""
        return self.arm or "f16c" in self.features

    @property
    def registers(self) -> int:
        return 16 if self.x86 and self.lanes < 16 else 32


@cache
def targets() -> dict[str, Target]:
    """The targets that this machine can run."""
    triple = llvm.get_process_triple()
    try:
        features = tuple(sorted(name for name, present in llvm.get_host_cpu_features().items() if present))
    except RuntimeError:  # LLVM cannot list them on every system
        features = ()
    found = {"host": Target(triple, llvm.get_host_cpu_name(), features), "generic": Target(triple, "generic", ())}
    if set(_AVX2) <= set(features):
        found["avx2"] = Target(triple, "x86-64-v3", _AVX2)
    return found


def current() -> Target:
    return _named(os.environ.get("BITTRUE_CPU") or "host")


@cache
def _named(name: str) -> Target:
    return targets()[names.choose("BITTRUE_CPU", name, targets())]
