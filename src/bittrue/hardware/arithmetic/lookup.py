"""Finding the datapath that a GPU uses for a pair of operands."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from bittrue.base import names
from bittrue.base.errors import BittrueError, BittrueWarning
from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.formats.schemes import Encoding, Scheme, element_of, get_encoding
from bittrue.hardware.arithmetic.datapath import ASSUMED, OWN, Datapath
from bittrue.hardware.arithmetic.instructions import Instruction, sparse_evidence
from bittrue.hardware.gpus import GPUS, Gpu

Pair = tuple[Encoding, Encoding]
Inputs = Encoding | str | tuple[Encoding | str, Encoding | str]

_MICROSCALED_ELEMENTS = (el.E4M3, el.E5M2, el.E3M2, el.E2M3, el.E2M1, el.MXINT8)
_MICROSCALES = ((el.E8M0, 32), (el.E8M0, 16), (el.UE4M3, 16))


def get_pair(inputs: Inputs) -> Pair:
    pair = inputs if isinstance(inputs, tuple | list) else (inputs, inputs)
    if len(pair) != 2:
        raise BittrueError(f"inputs={inputs!r} is not allowed; give one format or scheme, or a pair of them.")
    return get_encoding(pair[0]), get_encoding(pair[1])


def assumption(gpu: object, found: Datapath) -> str | None:
    return (
        f"The arithmetic of {gpu} is assumed: {found.source}."
        if found.evidence == ASSUMED and found.source != OWN
        else None
    )


def warn_if_assumed(gpu: object, found: Datapath) -> None:
    if message := assumption(gpu, found):
        warnings.warn(message, BittrueWarning, stacklevel=3)


def is_microscaled(encoding: Encoding) -> bool:
    """MX and NVFP4 need an instruction that applies their scales. Any other scales can be applied after one."""
    scaled = isinstance(encoding, Scheme) and (encoding.scale, encoding.block) in _MICROSCALES
    return scaled and element_of(encoding) in _MICROSCALED_ELEMENTS


def applies_scales(dp: Datapath, encoding: Encoding) -> bool:
    return isinstance(encoding, Scheme) and (encoding.scale, encoding.block) == (dp.scale, dp.block)


def beside_sparse(encoding: Encoding) -> Encoding:
    """An instruction's scale blocks count stored products, so the dense operand's span twice as much of K."""
    wide = is_microscaled(encoding) and isinstance(encoding, Scheme) and isinstance(encoding.block, int)
    return encoding.varied(block=2 * encoding.block) if wide else encoding  # type: ignore[union-attr]


def usual_pattern(encoding: Encoding) -> str:
    """The sparsity that the fastest instruction for an operand reads."""
    element = element_of(encoding)
    packed = element in (el.INT4, el.UINT4) or (element == el.E2M1 and is_microscaled(encoding))
    return "4:8" if packed else "1:2" if element == el.TF32 else "2:4"


def supports(gpu: Gpu, pair: Pair, sparsity: str | None = None) -> bool:
    return any(_offers(gpu, pair, sparsity))


def _offers(gpu: Gpu, pair: Pair, sparsity: str | None) -> Iterator[Instruction]:
    for row in gpu.instructions:
        dp = row.datapath
        scales = (applies_scales(dp, side) if dp.scale else not is_microscaled(side) for side in pair)
        if not (all(element_of(side) in row.types for side in pair) and all(scales)):
            continue
        if sparsity is None:
            yield row
        elif known := sparse_evidence(gpu.architecture, row):
            reads = "4:8" if dp.kind == "grouped" else usual_pattern(element_of(pair[0]))
            if sparsity == reads or (row.family == "own" and dp.kind != "grouped"):
                yield replace(row, known=known)


def variants(gpus: Iterable[Gpu], formats: tuple[Format, Format]) -> Iterator[tuple[Gpu, str, Datapath]]:
    """Every dense datapath for these elements, with its GPU and instruction family."""
    for gpu in gpus:
        for row in gpu.instructions:
            if all(fmt in row.types for fmt in formats):
                yield from ((gpu, row.family, _variant(row, formats, k)) for k in row.shapes.values())


def _variant(row: Instruction, formats: tuple[Format, Format], k: int) -> Datapath:
    """An instruction whose k is less than the datapath's terms is one short step."""
    return replace(row.datapath, inputs=formats, terms=min(row.datapath.terms, k // row.datapath.interleave))


def _sparse_shapes(row: Instruction) -> dict[str, int]:
    """PTX names a sparse shape by B's k, which is twice what A stores: mma.sp.m16n8k16 has 8 products."""
    return {shape.replace(f"k{k}", f"k{2 * k}"): k for shape, k in row.shapes.items()}


def select(
    gpu: Gpu,
    pair: Pair,
    accumulate: Format | str | None = None,
    instruction: str | None = None,
    sparsity: str | None = None,
) -> Datapath:
    wanted = None if accumulate is None else el.get_format(accumulate)
    found = _select(gpu, pair, wanted, None if instruction is None else str(instruction), sparsity)
    if found is None:
        raise refusal(gpu, pair, sparsity, wanted, instruction)
    return found


@lru_cache(maxsize=1024)
def _select(
    gpu: Gpu, pair: Pair, accumulate: Format | None, instruction: str | None, sparsity: str | None
) -> Datapath | None:
    words = [word for word in names.fold(instruction or "").split(".") if word not in ("sync", "aligned")]
    saturate = "satfinite" in words
    family, shape, *extra = *(word for word in words if word not in ("satfinite", "sp")), "", ""
    for row in _offers(gpu, pair, sparsity):
        path = row.datapath
        shapes = row.shapes | (_sparse_shapes(row) if shape and sparsity and "sp" in words else {})
        k = shapes.get(shape or next(iter(shapes)))
        sums = path.accumulate == accumulate if accumulate else path.accumulate != el.FP16 or row.family == "own"
        if k and sums and family in ("", row.family) and not any(extra) and (path.kind == "integer" or not saturate):
            path = _variant(row, (element_of(pair[0]), element_of(pair[1])), k)
            path = replace(path, saturate=saturate or path.saturate, sparsity=sparsity)
            if saturate and row.family not in ("tcgen05", "own") and gpu.architecture != "hopper":
                return path.known_by(
                    ASSUMED, "satfinite is taken to clamp once an instruction, as on Hopper and in tcgen05"
                )
            return path.known_by(*row.known)
    return None


def refusal(
    gpu: Gpu, pair: Pair, sparsity: str | None, accumulate: Format | None = None, instruction: str | None = None
) -> BittrueError:
    what = f"{sparsity} sparse " * bool(sparsity) + " times ".join(dict.fromkeys(map(str, pair)))
    offers = list(_offers(gpu, pair, sparsity))
    if not offers:
        if others := [name for name, other in GPUS.items() if supports(other, pair, sparsity)]:
            remedy = f"These have: {', '.join(others)}"
        elif sparsity and sparsity != usual_pattern(pair[0]) and supports(gpu, pair, usual_pattern(pair[0])):
            remedy = f"It reads the pattern {usual_pattern(pair[0])}"
        else:
            remedy = "No GPU has: give inputs='bf16', a datapath of your own, or gpu='ideal'"
        return BittrueError(f"{gpu} has no instruction for {what}. {remedy}.")
    choices: dict[str, list[str]] = {}
    for row in offers:
        choices.setdefault(str(row.datapath.accumulate), []).extend(f"{row.family}.{shape}" for shape in row.shapes)
    listed = "; ".join(f"{', '.join(dict.fromkeys(found))} into {fmt}" for fmt, found in choices.items())
    named, into = f" {instruction!r}" if instruction else "", f" into {accumulate}" if accumulate else ""
    return BittrueError(f"{gpu} has no known instruction{named} for {what}{into}. It has {listed}.")
