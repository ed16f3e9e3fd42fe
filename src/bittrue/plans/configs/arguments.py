"""Between a Scheme and the `weights` or `input_activations` table that describes it in compressed-tensors."""

from typing import Any

from bittrue.base.errors import BittrueError
from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.formats.schemes import SCHEMES, Scheme

WIDE_SCALES = (el.FP32, el.BF16, el.FP16)
_ELEMENTS: dict[Format, tuple[str, int]] = {
    el.E4M3: ("float", 8),
    el.E2M1: ("float", 4),
    el.INT8: ("int", 8),
    el.INT4: ("int", 4),
}
# With the scale rules that compressed-tensors applies to activations.
_MICROSCALED = {
    "nvfp4-pack-quantized": SCHEMES["nvfp4"].varied(scale_rule="compressed_tensors"),
    "mxfp4-pack-quantized": SCHEMES["mxfp4"].varied(scale_rule="even"),
    "mxfp8-quantized": SCHEMES["mxfp8"].varied(scale_rule="rceil"),
}
FORMATS = (*_MICROSCALED, "float-quantized", "int-quantized", "pack-quantized", "naive-quantized", "mixed-precision")


def _layout(scheme: Scheme) -> tuple[Any, ...]:
    return scheme.element, scheme.block, scheme.rows, scheme.scale, scheme.global_scale


def microscaled_format(scheme: Scheme) -> str | None:
    return next((name for name, known in _MICROSCALED.items() if _layout(known) == _layout(scheme)), None)


def format_for(weights: Scheme, activations: Scheme | None) -> str:
    if name := microscaled_format(weights):
        return name
    if weights.element == el.E4M3:
        return "float-quantized" if activations else "naive-quantized"
    return "int-quantized" if activations and weights.element == activations.element == el.INT8 else "pack-quantized"


def is_storable(scheme: Scheme, activations: bool) -> bool:
    plain = scheme.element in (el.E4M3, el.INT8, el.INT4) and scheme.scale in WIDE_SCALES and not scheme.global_scale
    tiles = not activations and isinstance(scheme.block, int) and scheme.element == el.E4M3
    return bool(microscaled_format(scheme)) or (plain and (scheme.rows == 1 or tiles))


def arguments_for(scheme: Scheme, dynamic: bool | str | None = None) -> dict[str, Any]:
    """`dynamic` is None for weights."""
    kind, bits = _ELEMENTS[scheme.element]
    table: dict[str, Any] = {"num_bits": bits, "type": kind, "symmetric": True, "dynamic": dynamic or False}
    if scheme.block == "tensor":
        return table | {"strategy": "tensor"}
    if scheme.block == "row":
        return table | {"strategy": "channel" if dynamic is None else "token"}
    if scheme.rows > 1:
        return table | {"strategy": "block", "block_structure": [scheme.rows, scheme.block]}
    table |= {"strategy": "tensor_group" if scheme.global_scale else "group", "group_size": scheme.block}
    if microscaled_format(scheme):
        table["scale_dtype"] = "torch.float8_e4m3fn" if scheme.global_scale else "torch.uint8"
    return table


def scheme_from(table: dict[str, Any]) -> Scheme:
    spelt = str(table.get("type", "int")).lower(), table.get("num_bits", 8)
    element = next((fmt for fmt, known in _ELEMENTS.items() if known == spelt), None)
    size = table.get("group_size")
    strategy = str(table.get("strategy") or ("tensor" if size is None else "group" if size > 0 else "channel")).lower()
    rows, columns = table.get("block_structure") or (1, None)
    blocks = {
        "tensor": "tensor",
        "channel": "row",
        "token": "row",
        "group": size,
        "tensor_group": size,
        "block": columns,
    }
    if element and (block := blocks.get(strategy)):
        two_level = strategy == "tensor_group"
        if not (element == el.E2M1 or two_level or table.get("scale_dtype") == "torch.uint8"):
            return named(Scheme(element, block, rows=rows))
        for known in _MICROSCALED.values():
            if (known.element, known.block, known.global_scale) == (element, block, two_level):
                return known
    groups = f" in groups of {size}" if size else ""
    raise BittrueError(
        f"its format, {spelt[1]}-bit {spelt[0]} by {strategy}{groups}, is unknown to bittrue; "
        "give a checkpoint in FP8, INT8, INT4, MXFP8, MXFP4 or NVFP4."
    )


def named(scheme: Scheme) -> Scheme:
    """Under the name of the built-in scheme that it equals, if there is one."""
    return next((known for known in SCHEMES.values() if known == scheme), scheme)
