"""Whatever may stand where a GPU's name goes: a name, "ideal", a datapath, or a TOML file of datapaths."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bittrue.base.errors import BittrueError, check_count
from bittrue.base.files import PathLike
from bittrue.base.text import is_toml_path, known_keys, located, read_toml
from bittrue.formats.definitions import Definitions, arguments_of
from bittrue.formats.elements import Format
from bittrue.formats.schemes import element_of
from bittrue.hardware.arithmetic import lookup
from bittrue.hardware.arithmetic.datapath import ASSUMED, OWN, Datapath
from bittrue.hardware.arithmetic.instructions import Instruction
from bittrue.hardware.gpus import Gpu, get_gpu, is_ideal

VERSION = 1
GpuLike = Gpu | Datapath | PathLike
_BASE = "h100"  # multiplies whatever a user's datapaths do not


def datapath(
    gpu: GpuLike, inputs: lookup.Inputs, accumulate: Format | str | None = None, instruction: str | None = None
) -> Datapath:
    """How `gpu` multiplies `inputs` (a format or scheme, or a pair): by default, with its fastest instruction.

    >>> dp = bt.datapath("h100", "e4m3")
    >>> dp.terms, dp.align_bits, dp.evidence
    (32, 13, 'captured')
    """
    chip = real_gpu(gpu)
    found = lookup.select(chip, lookup.get_pair(inputs), accumulate, instruction)
    lookup.warn_if_assumed(chip, found)
    return found


def get_device(gpu: GpuLike) -> Gpu | None:
    """None stands for "ideal"."""
    return None if is_ideal(gpu) else real_gpu(gpu)


def real_gpu(gpu: GpuLike) -> Gpu:
    if isinstance(gpu, Datapath):
        base = get_gpu(_BASE)
        return _extended(base, "your datapath", [_instruction(gpu, gpu.inputs)], None)
    if is_ideal(gpu):
        raise BittrueError("gpu='ideal' is the host's float32 matmul, and has no instructions; name a GPU.")
    return _load(Path(gpu)) if is_toml_path(gpu) else get_gpu(gpu)  # type: ignore[arg-type]


def _instruction(dp: Datapath, types: tuple[Format, ...]) -> Instruction:
    return Instruction("own", {f"k{dp.k}": dp.k}, types, dp, (ASSUMED, OWN))


def _extended(base: Gpu, name: str, rows: list[Instruction], promote_every: int | None) -> Gpu:
    library = replace(base.library, promote_every=promote_every)
    return replace(base, name=name, instructions=rows + base.instructions, library=library)


def _load(path: Path) -> Gpu:
    with read_toml(path, VERSION) as table:
        top = known_keys(table, ("base", "promote_every", "formats", "schemes", "datapaths", "chip"))
        base, definitions = get_gpu(top.get("base", _BASE)), Definitions(top)
        entries = top.get("datapaths", [])
        if not isinstance(entries, list) or not (entries or top.keys() & {"base", "promote_every", "chip"}):
            raise BittrueError("it describes no hardware; add a [[datapaths]] table.")
        every = top.get("promote_every", base.library.promote_every or 0)
        check_count("promote_every", every, 0)
        rows = []
        for number, entry in enumerate(entries, 1):
            with located(f"datapath {number}"):
                rows.append(_row(arguments_of(Datapath, entry), base, definitions))
        return _extended(base, path.stem, rows, every or None)


def _row(given: dict[str, Any], base: Gpu, definitions: Definitions) -> Instruction:
    """What the table leaves out is as in the base's datapath for those inputs, if it has one of that kind."""
    if not (inputs := given.pop("inputs", None)):
        raise BittrueError('inputs is missing; add a line such as inputs = ["e4m3", "e5m2"].')
    listed = inputs if isinstance(inputs, list) else [inputs]
    encodings = [definitions.encoding(entry, integers_scaled=False) for entry in listed]
    types, pair = tuple(map(element_of, encodings)), (encodings[0], encodings[0])
    for key in given.keys() & {"accumulate", "scale", "widen"}:
        given[key] = definitions.format(given[key])
    try:
        start = lookup.select(base, pair, given.get("accumulate"))
    except BittrueError:
        start = None
    if start and given.get("kind", start.kind) == start.kind:
        dp = replace(start, **given)
    else:
        dp = Datapath((types[0], types[0]), **given)
    for fmt in types:  # so that an input that does not suit is refused now
        replace(dp, inputs=(types[0], fmt))
    return _instruction(dp, types)
