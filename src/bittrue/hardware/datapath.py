"""The record that says how a matrix unit adds."""

from dataclasses import KW_ONLY, dataclass, field, replace

from bittrue import names
from bittrue.errors import BittrueError, check_count
from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat, Format, IntFormat

CAPTURED, PUBLISHED, ASSUMED = EVIDENCE = ("captured", "published", "assumed")  # strongest first
KINDS = ("fused", "grouped", "fma", "integer")
GROUP = 16  # products that a "grouped" datapath adds exactly before it aligns


@dataclass(frozen=True)
class Datapath:
    """One step of a dot product, d = c + sum(a[k] * b[k]). docs/arithmetic.md gives the rule for each kind.

    Only the built-in records carry evidence: a copy made by `dataclasses.replace` is "assumed".
    """

    inputs: tuple[Format, Format]
    accumulate: Format = el.FP32
    _: KW_ONLY
    kind: str = "fused"
    terms: int = 16  # products in a step (L)
    align_bits: int = 25  # fraction bits kept below the largest exponent (F)
    floor: int | None = None  # the least exponent that terms are aligned to
    result_bits: int | None = None  # fraction bits of a step's result; None: all that `accumulate` has
    rounding: str = "toward_zero"  # of a step's result
    scale: FloatFormat | None = None  # the format of the block scales that the instruction applies
    block: int = 32  # elements under one such scale
    widen: FloatFormat | None = None  # the format that operands are converted to first
    interleave: int = 1  # steps in an instruction that take turns at pairs of products
    c_last: bool = False  # an instruction starts from +0, and adds c at its end as IEEE 754 does
    saturate: bool = False  # an integer step clamps where it would wrap
    evidence: str = field(default=ASSUMED, init=False, compare=False)
    source: str = field(default="your own datapath", init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        pair = self.inputs if isinstance(self.inputs, tuple | list) else (self.inputs,) * 2
        if len(pair) != 2:
            raise BittrueError(f"inputs={self.inputs!r} is not allowed; give one format or a pair.")
        object.__setattr__(self, "inputs", tuple(el.get_format(fmt) for fmt in pair))
        object.__setattr__(self, "kind", names.choose("datapath kind", self.kind, KINDS))
        object.__setattr__(self, "rounding", names.choose("result rounding", self.rounding, el.ROUNDINGS[:-1]))
        for name in ("accumulate", "scale", "widen"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, el.get_format(getattr(self, name)))
        check_count("terms", self.terms, 1, 256)
        check_count("interleave", self.interleave, 1, 4)
        self._check_options()
        if self.kind == "integer":
            self._check_integer()
        elif self.kind == "fma":
            self._check_fma()
        else:
            self._check_aligned()

    def _check_options(self) -> None:
        for option, used, kinds in (
            ("scale", self.scale, ("fused", "grouped")),
            ("result_bits", self.result_bits is not None, ("fused", "grouped")),
            ("widen", self.widen, ("fused",)),
            ("interleave", self.interleave > 1, ("fused",)),
            ("c_last", self.c_last, ("fused", "fma")),
            ("saturate", self.saturate, ("integer",)),
        ):
            if used and self.kind not in kinds:
                raise BittrueError(f"{option} has no meaning for kind={self.kind!r}; leave it at its default.")

    def _check_integer(self) -> None:
        whole = all(isinstance(f, IntFormat) and f.bits <= 16 and not f.fraction_bits for f in self.inputs)
        if not whole or self.accumulate != el.INT32:
            raise BittrueError("An integer datapath needs integer inputs of up to 16 bits and accumulate='int32'.")

    def _check_fma(self) -> None:
        fit = self.accumulate == el.FP64 or (self.accumulate == el.FP32 and all(f.fits_float32 for f in self.inputs))
        if not fit:
            raise BittrueError("An fma datapath needs accumulate='fp32' or 'fp64', wide enough to hold its inputs.")

    def _check_aligned(self) -> None:
        if not all(isinstance(f, FloatFormat) and f.fits_float32 for f in self.inputs):
            raise BittrueError(f"A {self.kind} datapath needs float inputs up to fp32; for others change its kind.")
        if self.accumulate not in (el.FP32, el.FP16, el.BF16):
            raise BittrueError(
                f"A {self.kind} datapath cannot accumulate in {self.accumulate}; use fp32, fp16 or bf16."
            )
        # The kernels hold a step's exact sum in the 53 bits of a float64.
        headroom = (self.terms * (144 if self.kind == "grouped" else 4) + 2).bit_length()
        check_count("align_bits", self.align_bits, 1, 53 - headroom)
        if self.floor is not None:
            check_count("floor", self.floor, -600, 64)
        if self.result_bits is not None:
            check_count("result_bits", self.result_bits, 1, self.sum_format.mantissa_bits)
        if self.interleave > 1 and self.terms % 2:
            raise BittrueError(f"Interleaved steps take pairs, so terms={self.terms} must be even.")
        if self.widen and not all(_holds(self.widen, fmt) for fmt in self.inputs):
            raise BittrueError(f"widen={self.widen} cannot hold every input value; choose a wider format.")
        if self.kind == "grouped":
            if self.inputs != (el.E2M1, el.E2M1) or self.scale not in (el.E8M0, el.UE4M3) or self.terms % GROUP:
                raise BittrueError("A grouped datapath needs e2m1 inputs, e8m0 or ue4m3 scales, and terms = 16 n.")
        elif self.scale not in (None, el.E8M0):
            raise BittrueError(f"A fused datapath cannot apply {self.scale} scales; use scale='e8m0' or None.")
        check_count("block", self.block, GROUP)
        if self.block % GROUP:
            raise BittrueError(f"block={self.block} must be a multiple of {GROUP}.")

    @property
    def k(self) -> int:
        """The run of k that is processed as a whole. A short last one is padded with zeros."""
        return self.terms * self.interleave

    @property
    def sum_format(self) -> FloatFormat:
        """`accumulate`, for the kinds that add floats."""
        assert isinstance(self.accumulate, FloatFormat)
        return self.accumulate

    def known_by(self, evidence: str, source: str) -> "Datapath":
        """A copy that carries this evidence."""
        copy = replace(self)
        object.__setattr__(copy, "evidence", evidence)
        object.__setattr__(copy, "source", source)
        return copy


def _holds(wide: Format, narrow: Format) -> bool:
    floats = isinstance(wide, FloatFormat) and isinstance(narrow, FloatFormat)
    return floats and wide.smallest <= narrow.smallest and wide.max >= narrow.max and wide.bits >= narrow.bits


def weakest(*evidence: str) -> str:
    return max(evidence, key=EVIDENCE.index)
