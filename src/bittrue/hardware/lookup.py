"""Finding the datapath that a GPU uses for a pair of operands."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from bittrue import names
from bittrue.errors import BittrueError, BittrueWarning
from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.formats.schemes import Encoding, Scheme, element_of, get_encoding
from bittrue.hardware.datapath import ASSUMED, Datapath
from bittrue.hardware.gpus import GPUS, Gpu, get_gpu
from bittrue.hardware.instructions import Instruction

Pair = tuple[Encoding, Encoding]
Inputs = Encoding | str | tuple[Encoding | str, Encoding | str]


def datapath(
    gpu: str, inputs: Inputs, accumulate: Format | str | None = None, instruction: str | None = None
) -> Datapath:
    """How `gpu` multiplies `inputs` (a format or scheme, or a pair): by default, with its fastest instruction."""
    found = select(get_gpu(gpu), get_pair(inputs), accumulate, instruction)
    warn_if_assumed(gpu, found)
    return found


def get_pair(inputs: Inputs) -> Pair:
    pair = inputs if isinstance(inputs, tuple | list) else (inputs, inputs)
    if len(pair) != 2:
        raise BittrueError(f"inputs={inputs!r} is not allowed; give one format or scheme, or a pair of them.")
    return get_encoding(pair[0]), get_encoding(pair[1])


def warn_if_assumed(gpu: object, found: Datapath) -> None:
    if found.evidence == ASSUMED:
        warnings.warn(f"The arithmetic of {gpu} is assumed: {found.source}.", BittrueWarning, stacklevel=3)


def block_scale(encoding: Encoding) -> tuple[Format, int] | None:
    """The scale format and block size that an instruction must apply. Wider scales are applied after it."""
    if isinstance(encoding, Scheme) and encoding.scale.bits <= 8 and isinstance(encoding.block, int):
        return encoding.scale, encoding.block
    return None


def supports(gpu: Gpu, pair: Pair) -> bool:
    return any(_offers(gpu, pair))


def _offers(gpu: Gpu, pair: Pair) -> Iterator[Instruction]:
    for row in gpu.instructions:
        scale = (row.datapath.scale, row.datapath.block) if row.datapath.scale else None
        if all(element_of(side) in row.types and block_scale(side) == scale for side in pair):
            yield row


def select(gpu: Gpu, pair: Pair, accumulate: Format | str | None = None, instruction: str | None = None) -> Datapath:
    wanted = None if accumulate is None else el.get_format(accumulate)
    found = _select(gpu, pair, wanted, None if instruction is None else str(instruction))
    if found is None:
        raise refusal(gpu, pair, wanted, instruction)
    return found


@cache
def _select(gpu: Gpu, pair: Pair, accumulate: Format | None, instruction: str | None) -> Datapath | None:
    words = [word for word in names.fold(instruction or "").split(".") if word not in ("sync", "aligned")]
    saturate = "satfinite" in words
    family, shape, *extra = *(word for word in words if word != "satfinite"), "", ""
    for row in _offers(gpu, pair):
        path = row.datapath
        k = row.shapes.get(shape or next(iter(row.shapes)))
        sums = path.accumulate == accumulate if accumulate else path.accumulate != el.FP16
        if k and sums and family in ("", row.family) and not any(extra) and (path.kind == "integer" or not saturate):
            inputs = element_of(pair[0]), element_of(pair[1])
            path = replace(path, inputs=inputs, terms=min(path.terms, k // path.interleave), saturate=saturate)
            if saturate and row.family != "tcgen05":
                return path.known_by(ASSUMED, "satfinite is taken to clamp once an instruction, as tcgen05 does")
            return path.known_by(*row.known)
    return None


def refusal(gpu: Gpu, pair: Pair, accumulate: Format | None = None, instruction: str | None = None) -> BittrueError:
    what = str(pair[0]) if pair[0] == pair[1] else f"{pair[0]} times {pair[1]}"
    offers = list(_offers(gpu, pair))
    if not offers:
        others = [name for name, other in GPUS.items() if supports(other, pair)]
        remedy = f"These have: {', '.join(others)}" if others else "No GPU has: give inputs='bf16', or gpu='ideal'"
        return BittrueError(f"{gpu} has no instruction for {what}. {remedy}.")
    choices: dict[str, list[str]] = {}
    for row in offers:
        choices.setdefault(str(row.datapath.accumulate), []).extend(f"{row.family}.{shape}" for shape in row.shapes)
    listed = "; ".join(f"{', '.join(dict.fromkeys(found))} into {fmt}" for fmt, found in choices.items())
    named, into = f" {instruction!r}" if instruction else "", f" into {accumulate}" if accumulate else ""
    return BittrueError(f"{gpu} has no known instruction{named} for {what}{into}. It has {listed}.")
