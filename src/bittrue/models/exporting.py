"""An export: where it goes, whether there is room, and what it holds once it is written."""

import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from bittrue.base.errors import BittrueError, check_count
from bittrue.base.files import PathLike, staged, writable_folder
from bittrue.base.results import Record, Result
from bittrue.checkpoints.dialects.dialect import Written, writer_named
from bittrue.checkpoints.origin import Origin
from bittrue.checkpoints.snapshot import Snapshot, is_pretrained
from bittrue.checkpoints.writing import Writer
from bittrue.plans.decision import narrow
from bittrue.plans.plan import Plan
from bittrue.plans.stored import RECORD, SAVED

MARKS = (RECORD, SAVED)  # of a folder that bittrue wrote
SHARD_SIZE = "5GB"


@dataclass(frozen=True)
class ExportGroup(Record):
    weights: str
    activations: str | None
    format: str
    layers: tuple[str, ...]  # once for each of its matrices


@dataclass(frozen=True)
class Export(Result):
    model: str
    recipe: str
    plan: str  # its digest
    folder: str
    format: str
    groups: tuple[ExportGroup, ...]
    kv_cache: str | None
    files: Mapping[str, int]  # with their bytes
    notes: tuple[str, ...]


class Target:
    """Making one refuses a place that cannot be written. Not even `force` replaces one of the `inputs`."""

    def __init__(
        self, folder: PathLike, format: str, shard_size: int | str, force: bool, inputs: Iterable[object]
    ) -> None:
        self.dialect, self._shard_bytes, self._inputs = writer_named(format), _bytes(shard_size), list(inputs)
        self._format, self._given, self._force = format, folder, force
        self.folder = self._place()

    def _place(self) -> Path:
        return writable_folder(self._given, self._force, MARKS, self._inputs)

    def check_room(self, plan: Plan) -> None:
        least, target = plan.weight_bytes, self.folder
        least += min(least, self._shard_bytes)  # A shard is on the disk twice while it is put in order.
        if least > (free := shutil.disk_usage(next(folder for folder in target.parents if folder.exists())).free):
            raise BittrueError(
                f"{target} needs {least / 1e6:.1f} MB or more, and its disk has {free / 1e6:.1f} MB free; "
                "make room, or give another place."
            )

    def write(self, snapshot: Snapshot, origin: Origin) -> Export:
        if not is_pretrained(snapshot.model):
            raise BittrueError(
                f"A {type(snapshot.model).__name__} has no config.json for a server to read; use qm.save."
            )
        plan, writer = snapshot.plan, Writer(snapshot, self.dialect, origin.saved_as or snapshot.model.dtype)
        self.check_room(plan)
        with staged(self._place) as folder:
            folder.mkdir()
            writer.write_configuration(folder)
            origin.write(folder)
            written = writer.write(folder, self._shard_bytes, origin.unused)
            sizes = {path.name: path.stat().st_size for path in sorted(folder.iterdir()) if path.is_file()}
        notes = []
        if writer.unrounded > plan.weight_bytes / 1000:
            notes.append(
                f"Wide tensors that 16 bits cannot hold stay float32, which adds {writer.unrounded / 1e6:.3g} MB."
            )
        if origin.unused:
            count, first = len(origin.unused), min(origin.unused)
            notes.append(f"{count} tensors that the model does not use, such as {first}, are as they were.")
        about = origin.name, plan.name, plan.digest, str(self.folder), written.format or self._format
        cache = plan.kv_cache.name if plan.kv_cache else None
        return Export(*about, _groups(plan, written), cache, sizes, tuple(notes))


def _groups(plan: Plan, written: Written) -> tuple[ExportGroup, ...]:
    found: dict[tuple[object, ...], tuple[tuple[str, str | None, str], list[str]]] = {}
    for name, each in plan.layers.items():
        if each.quantized:
            inputs = narrow(each.activations)
            about = str(each.weights), inputs.name if inputs else None, written.formats.get(name, written.format)
            _, layers = found.setdefault((each.weights, inputs), (about, []))
            layers += [name] * len(plan.structure.layers[name].matrices)
    return tuple(ExportGroup(*about, tuple(layers)) for about, layers in found.values())


def _bytes(size: int | str) -> int:
    if not isinstance(size, str):
        check_count("shard_size", size)
        return size
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*([kmgt])(i?)b?\s*", size.lower())
    if not (match and float(match[1])):
        raise BittrueError(f"--shard-size {size!r} is not allowed; give a size such as 500MB or 2GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (1 + "kmgt".index(match[2])))
