"""Block schemes: an element format, and how its scales are shared and chosen."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from bittrue import names
from bittrue.errors import BittrueError, check_count
from bittrue.formats import elements as el
from bittrue.formats.elements import Format, IntFormat

# The rules for each kind of scale, the default first. docs/formats.md has their formulas.
POWER_OF_TWO_RULES = ("floor", "ceil", "even", "rceil")
TWO_LEVEL_RULES = ("torchao", "modelopt", "te", "compressed_tensors")
INTEGER_RULES = ("full", "max")


@dataclass(frozen=True)
class Scheme:
    """value = element * scale of its block (* global scale, where there is one)."""

    element: Format
    block: int | str  # elements along the axis that share a scale, or "row" or "tensor"
    _: KW_ONLY
    rows: int = 1  # neighbouring rows that share it too
    scale: Format = el.FP32
    global_scale: bool = False  # a float32 multiplier for the whole tensor
    scale_rule: str | None = None
    name: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "element", el.get_format(self.element))
        object.__setattr__(self, "scale", el.get_format(self.scale))
        if isinstance(self.block, str):
            object.__setattr__(self, "block", names.choose("block", self.block, ("row", "tensor")))
        else:
            check_count("block", self.block, 1, 1 << 30)
        check_count("rows", self.rows, 1, 1 << 30)
        if not self.name:
            object.__setattr__(self, "name", f"{self.element}/{self.block}")
        if not (self.element.fits_float32 and self.scale.fits_float32):
            raise BittrueError(f"{self} is too wide; float32 must hold its elements and its scales.")
        if self.scale.nan_code is None:
            raise BittrueError(f"The scale format {self.scale} has no NaN to mark a bad block; use one that has.")
        if self.global_scale and (self.block == "tensor" or self.power_of_two):
            raise BittrueError(f"A global scale adds nothing to {self}; set global_scale=False.")
        rule = self.rules[0] if self.scale_rule is None else self.scale_rule
        object.__setattr__(self, "scale_rule", names.choose(f"{self} scale rule", rule, self.rules))

    def __str__(self) -> str:
        return self.name

    @property
    def power_of_two(self) -> bool:
        return not isinstance(self.scale, IntFormat) and self.scale.mantissa_bits == 0

    @property
    def rules(self) -> tuple[str, ...]:
        if self.power_of_two:
            return POWER_OF_TWO_RULES
        if self.global_scale:
            return TWO_LEVEL_RULES
        return INTEGER_RULES if isinstance(self.element, IntFormat) and self.element.signed else ("max",)

    @property
    def uses_tensor_amax(self) -> bool:
        return self.global_scale or self.block == "tensor"

    def varied(self, **changes: Any) -> "Scheme":
        """A copy with the changes that are not None."""
        changes = {key: value for key, value in changes.items() if value not in (None, getattr(self, key))}
        name = f"{self}/{changes['block']}" if "block" in changes else self.name
        return replace(self, name=name, **changes) if changes else self

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the scales of a tensor whose blocks run along its last axis."""
        if self.block == "tensor":
            return (1,) * len(shape)
        blocks = -(-shape[-1] // self.block) if isinstance(self.block, int) else 1
        return (*shape[:-2], *(-(-rows // self.rows) for rows in shape[-2:-1]), blocks)


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme(el.E4M3, "tensor", name="fp8"),
        Scheme(el.E5M2, "tensor", name="fp8_e5m2"),
        Scheme(el.E4M3, "row", name="fp8_row"),
        Scheme(el.E4M3, 128, name="fp8_group"),
        Scheme(el.E4M3, 128, rows=128, name="fp8_block"),
        Scheme(el.E4M3, 32, scale=el.E8M0, name="mxfp8"),
        Scheme(el.E5M2, 32, scale=el.E8M0, name="mxfp8_e5m2"),
        Scheme(el.E2M3, 32, scale=el.E8M0, name="mxfp6_e2m3"),
        Scheme(el.E3M2, 32, scale=el.E8M0, name="mxfp6_e3m2"),
        Scheme(el.E2M1, 32, scale=el.E8M0, name="mxfp4"),
        Scheme(el.MXINT8, 32, scale=el.E8M0, name="mxint8"),
        Scheme(el.E2M1, 16, scale=el.UE4M3, global_scale=True, name="nvfp4"),
        Scheme(el.INT8, "row", name="int8"),
        Scheme(el.INT4, 128, name="int4"),
    )
}
_NAMED = SCHEMES | {"mxfp8_e4m3": SCHEMES["mxfp8"], "mxfp6": SCHEMES["mxfp6_e2m3"]}

Encoding = Format | Scheme  # how an operand is stored


def get_scheme(scheme: Scheme | str) -> Scheme:
    if (found := scheme if isinstance(scheme, Scheme) else names.find(scheme, _NAMED)) is None:
        raise names.unknown("scheme", scheme, SCHEMES)
    return found


def get_encoding(name: Encoding | str, *, integers_scaled: bool = False) -> Encoding:
    """A format or a scheme. "int8" and "int4" name one of each, and `integers_scaled` picks the scheme."""
    scheme = name if isinstance(name, Scheme) else names.find(name, _NAMED)
    fmt = el.find_format(name)
    if scheme and (fmt is None or integers_scaled or scheme.power_of_two):
        return scheme
    if fmt is None:
        raise names.unknown("format or scheme", name, el.FORMATS | SCHEMES)
    return fmt


def element_of(encoding: Encoding) -> Format:
    return encoding.element if isinstance(encoding, Scheme) else encoding
