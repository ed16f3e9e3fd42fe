"""The files of a checkpoint's folder: JSON, shards of safetensors, and a folder that appears whole or not at all."""

import json
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from bittrue.errors import BittrueError
from bittrue.textfiles import read_json

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
RECORD, VERSION = "bittrue.json", 1  # what an export notes about itself


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_record(folder: Path) -> dict[str, Any]:
    """Empty unless bittrue wrote the checkpoint."""
    record = read_json(folder / RECORD) if (folder / RECORD).is_file() else {"version": VERSION}
    if record.get("version") != VERSION:
        raise BittrueError(
            f"{folder / RECORD} has version {record.get('version')!r}, and this bittrue reads version {VERSION}; "
            "upgrade bittrue."
        )
    return record


def read_tensors(folder: Path) -> dict[str, Tensor]:
    names = [WEIGHTS]
    if not (folder / WEIGHTS).is_file() and (folder / INDEX).is_file():
        homes = read_json(folder / INDEX).get("weight_map")
        names = sorted(set(map(str, homes.values()))) if isinstance(homes, dict) else []
        if not names or any(Path(name).name != name for name in names):
            raise BittrueError(f"The weight_map of {folder / INDEX} must name files beside it; fetch it again.")
    tensors: dict[str, Tensor] = {}
    for name in names:
        try:
            tensors |= load_file(folder / name)
        except (OSError, SafetensorError) as error:
            raise BittrueError(
                f"Cannot load the weights in {folder / name}: {error}. Check that it is whole."
            ) from None
    return tensors


def write_tensors(folder: Path, layers: Iterable[dict[str, Tensor]], shard_bytes: int) -> None:
    """Holds one shard at a time. The tensors of one layer stay in one shard."""
    shards: list[list[str]] = []
    total = 0
    for shard in _shards(layers, shard_bytes):
        path = folder / f"{len(shards)}.part"
        save_file({name: tensor.contiguous() for name, tensor in shard.items()}, path, {"format": "pt"})
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves it readable to its owner only
        shards.append(list(shard))
        total += _size(shard)
    homes: dict[str, str] = {}
    for number, names in enumerate(shards):
        name = WEIGHTS if len(shards) == 1 else f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"{number}.part").rename(folder / name)
        homes |= dict.fromkeys(names, name)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": homes})


def _size(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _shards(layers: Iterable[dict[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for layer in layers:
        if shard and _size(shard) + _size(layer) > limit:
            yield shard
            shard = {}
        shard |= layer
    yield shard


def check_target(target: Path, overwrite: bool) -> None:
    """Only an empty folder, or on request an earlier export, may be replaced."""
    try:
        nearest = next(folder for folder in (target, *target.parents) if folder.exists())
        if not nearest.is_dir():
            raise BittrueError(f"{nearest} is a file; give -o the name of a new folder.")
        if not os.access(nearest.parent if nearest == target else nearest, os.W_OK | os.X_OK):
            raise BittrueError(f"Cannot write {target}: permission denied. Give -o another place.")
        if nearest != target:
            return
        if Path.cwd().is_relative_to(target) or os.path.ismount(target):
            raise BittrueError(f"{target} is in use and cannot be replaced; give -o a new folder inside it.")
        if not any(target.iterdir()):
            return
        if not (target / RECORD).is_file():
            raise BittrueError(f"{target} holds files that are no export of bittrue's; give -o a new folder.")
    except OSError as error:
        raise _unwritten(target, error) from None
    if not overwrite:
        raise BittrueError(f"{target} exists; give -o a new folder, or pass --force to replace it.")


@contextmanager
def staged(target: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden folder to fill, which takes the place of `target` only if the block ends well."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _terminable():
            scratch = Path(tempfile.mkdtemp(prefix=".bittrue-export-", dir=target.parent))
            new, old = scratch / "new", scratch / "old"
            try:
                new.mkdir()
                yield new
                for path in new.rglob("*"):
                    if path.is_file():
                        with path.open("rb+") as file:
                            os.fsync(file.fileno())  # some file systems report a full disk only now
                check_target(target, overwrite)
                if target.exists():
                    target.rename(old)
                new.rename(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
                shutil.rmtree(scratch, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise _unwritten(target, error) from None


def _unwritten(target: Path, error: Exception) -> BittrueError:
    reason = getattr(error, "strerror", None) or error
    return BittrueError(f"Cannot write {target}: {reason}. Nothing was changed; make room, or give -o another place.")


@contextmanager
def _terminable() -> Iterator[None]:
    """Let `kill` unwind the stack, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
