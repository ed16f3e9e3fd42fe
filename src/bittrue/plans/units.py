"""A GPU as a plan sees it: the datapaths that are known, the rates that are, and a guess where only one of them is."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from bittrue.base import names
from bittrue.base.errors import BittrueError
from bittrue.base.text import is_toml_path, open_text
from bittrue.formats import elements as el
from bittrue.formats.elements import FloatFormat, Format, IntFormat
from bittrue.formats.schemes import element_of
from bittrue.hardware.arithmetic import lookup
from bittrue.hardware.arithmetic.datapath import ASSUMED, Datapath
from bittrue.hardware.arithmetic.lookup import Pair, is_microscaled, usual_pattern
from bittrue.hardware.chips.lookup import get_chip
from bittrue.hardware.chips.rates import Chip
from bittrue.hardware.devices import GpuLike, get_device
from bittrue.hardware.gpus import Gpu, find_gpu

_UNITS: dict[Format, str] = {
    **{fmt: fmt.name for fmt in (el.FP64, el.FP32, el.TF32, el.FP16, el.BF16)},
    **dict.fromkeys((el.E4M3, el.E5M2, el.E4M3FNUZ, el.E5M2FNUZ), "fp8"),
    **dict.fromkeys((el.E3M2, el.E2M3), "fp6"),
    el.E2M1: "fp4",
    **dict.fromkeys((el.INT8, el.UINT8), "int8"),
    **dict.fromkeys((el.INT4, el.UINT4), "int4"),
}


@dataclass(frozen=True)
class Hardware:
    gpu: Gpu
    chip: Chip | None  # None if there are no speed figures
    name: str = field(compare=False)  # as the user spelt it
    own: Datapath | str | None = field(default=None, compare=False, repr=False)  # a user's datapath, or a file's text
    unpriced: str = field(default="", compare=False, repr=False)  # why there is no chip, with the remedy

    def __str__(self) -> str:
        return self.gpu.name

    def __reduce__(self) -> tuple[Any, ...]:
        """A listed GPU goes by name, so that it comes back equal. A chip's read-only table cannot be pickled."""
        if find_gpu(self.name) is self.gpu:
            return _named, (self.name,)
        chip = self.chip and replace(self.chip, tflops=dict(self.chip.tflops))
        return Hardware, (self.gpu, chip, self.name, self.own, self.unpriced)

    @property
    def usual_dtype(self) -> Format:
        return next(fmt for fmt in (el.BF16, el.FP16, el.FP32) if lookup.supports(self.gpu, (fmt, fmt)))

    def multiplies(self, pair: Pair) -> bool:
        """Either an instruction or a rate is evidence enough."""
        return lookup.supports(self.gpu, pair) or self.unit(pair) is not None

    def skips_zeros(self, pair: Pair, pattern: str) -> bool:
        return lookup.supports(self.gpu, pair, pattern) or pattern == self.rated_pattern(pair)

    def unit(self, pair: Pair) -> str | None:
        """The key of the chip's rate for these operands as they are, if it has one."""
        (a, b), rates = map(element_of, pair), self.chip.tflops if self.chip else {}
        own = names.find(str(a), {unit: unit for unit in rates}) if a == b else None
        if max(a.bits, b.bits) >= 16:
            return _UNITS[a] if pair[0] == pair[1] and _UNITS.get(a) in rates else own
        units, scaled = {_UNITS.get(a, ""), _UNITS.get(b, "")}, [is_microscaled(side) for side in pair]
        if own or (any(scaled) and ("fp4" not in rates or isinstance(a, IntFormat))):
            return own
        if units <= {"fp8", "fp6", "fp4"} and units <= rates.keys():
            # Only FP4 times FP4, with block scales, gets the FP4 rate.
            return "fp4" if units == {"fp4"} and all(scaled) else "fp6" if units == {"fp6"} else "fp8"
        units = {"int8"} if units == {"int8", "int4"} else units
        return units.pop() if len(units) == 1 and units <= rates.keys() else None

    def rated_pattern(self, pair: Pair) -> str | None:
        """The sparsity that the chip's sparse rate is for."""
        if not self.chip or self.chip.sparse_factor <= 1 or (unit := self.unit(pair)) in (None, "fp32", "fp64"):
            return None
        return usual_pattern(pair[1] if unit == "fp4" else element_of(pair[0]))

    def nearest_unit(self, pair: Pair) -> str:
        """For an instruction with no rate: the narrowest unit that is as wide."""
        bits, whole = max(element_of(side).bits for side in pair), isinstance(element_of(pair[0]), IntFormat)
        units = [*(("int8", "fp8") if whole else ("fp8", "int8")) * (bits <= 8), *("bf16", "fp16") * (bits <= 16)]
        return next((unit for unit in units if self.chip and unit in self.chip.tflops), "fp32")

    def assumed(self, pair: Pair) -> Datapath:
        """For a rate with no instruction: that of other formats on the same unit, or else plain sums."""
        inputs, unit = (element_of(pair[0]), element_of(pair[1])), self.unit(pair)
        for row in self.gpu.instructions:
            if _UNITS.get(row.types[0]) == unit and not row.datapath.scale and row.datapath.accumulate != el.FP16:
                with suppress(BittrueError):
                    known = f"it has a rate for {unit}, and is taken to add these formats as it adds {row.types[0]}"
                    return replace(row.datapath, inputs=inputs).known_by(ASSUMED, known)
        plain = Datapath(inputs, kind="fma", terms=1) if isinstance(inputs[0], FloatFormat) else Datapath(inputs)
        return plain.known_by(ASSUMED, f"it has a rate for {unit}, and is taken to add each product in turn")


def hardware(gpu: Hardware | GpuLike | None) -> Hardware | None:
    """None stands for "ideal"."""
    if gpu is None or isinstance(gpu, Hardware):
        return gpu
    return _named(gpu) if isinstance(gpu, str) and not is_toml_path(gpu) else _described(gpu)


@lru_cache(maxsize=256)
def _named(name: str) -> Hardware | None:
    return _described(name)


def _described(gpu: GpuLike) -> Hardware | None:
    if (device := get_device(gpu)) is None:
        return None
    if isinstance(gpu, Datapath):
        remedy = "describe it in a .toml file with a [chip] table, or name a GPU"
        return Hardware(device, None, device.name, gpu, f"A datapath alone has no speed figures; {remedy}.")
    try:
        chip, unpriced = get_chip(gpu if isinstance(gpu, Path) else str(gpu)), ""
    except BittrueError as error:  # Only a price needs one.
        chip, unpriced = None, str(error)
    if not is_toml_path(gpu):
        return Hardware(device, chip, str(gpu), None, unpriced)
    with open_text(Path(str(gpu))) as file:
        return Hardware(device, chip, device.name, file.read(), unpriced)
