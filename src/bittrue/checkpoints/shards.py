"""The files of a checkpoint's folder: JSON, shards of safetensors, and a folder that appears whole or not at all."""

import json
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from bittrue.base.errors import BittrueError
from bittrue.base.text import read_json

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
RECORD, VERSION = "bittrue.json", 1  # what an export notes about itself
_CHUNK = 1 << 24  # bytes copied at a time
_DTYPES = {  # in the order that a file holds them
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int16: "I16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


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


def shard_names(index: Path) -> list[str]:
    homes = read_json(index).get("weight_map")
    names = sorted(set(map(str, homes.values()))) if isinstance(homes, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise BittrueError(f"The weight_map of {index} must name files beside it; fetch it again.")
    return names


def read_tensors(folder: Path) -> dict[str, Tensor]:
    sharded = not (folder / WEIGHTS).is_file() and (folder / INDEX).is_file()
    names = shard_names(folder / INDEX) if sharded else [WEIGHTS]
    tensors: dict[str, Tensor] = {}
    for name in names:
        try:
            tensors |= load_file(folder / name)
        except (OSError, SafetensorError) as error:
            raise _unread(folder / name, error) from None
    return tensors


class Unread(NamedTuple):
    """A tensor that is read, or expanded, only when it is needed."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def unread_tensors(paths: list[Path]) -> dict[str, Unread]:
    """From the headers alone."""
    found = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            stamp = _stamp(path)
            for key in file.keys():  # noqa: SIM118
                found[key] = Unread(tuple(file.get_slice(key).get_shape()), partial(_read_one, path, stamp, key))
    return found


def _read_one(path: Path, stamp: tuple[int, int], key: str) -> Tensor:
    """The file is mapped anew each time, so that its pages go when the tensor does."""
    try:
        if _stamp(path) != stamp:
            raise BittrueError(f"{path} changed while it was being streamed; run again, and leave it alone.")
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
    except (OSError, SafetensorError) as error:
        raise _unread(path, error) from None
    return tensor


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _unread(path: Path, error: Exception) -> BittrueError:
    return BittrueError(f"Cannot load the weights in {path}: {error}. Check that it is whole.")


def write_tensors(folder: Path, layers: Iterable[dict[str, Tensor]], shard_bytes: int) -> None:
    """Holds one layer at a time. The tensors of one layer stay in one shard."""
    shards: list[list[str]] = []
    total = 0
    with tempfile.TemporaryFile(dir=folder) as spool:
        for shard in _shards(layers, shard_bytes, spool):
            _write_shard(folder / f"{len(shards)}.part", shard, spool)
            shards.append(list(shard))
            total += sum(entry.size for entry in shard.values())
    homes: dict[str, str] = {}
    for number, names in enumerate(shards):
        name = WEIGHTS if len(shards) == 1 else f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"{number}.part").rename(folder / name)
        homes |= dict.fromkeys(names, name)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": homes})


class _Spooled(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    start: int
    size: int


def _shards(layers: Iterable[dict[str, Tensor]], limit: int, spool: IO[bytes]) -> Iterator[dict[str, _Spooled]]:
    shard: dict[str, _Spooled] = {}
    for layer in layers:
        if shard and spool.tell() + sum(tensor.nbytes for tensor in layer.values()) > limit:
            yield shard
            shard = {}
            spool.seek(0)
        for name, tensor in layer.items():
            shard[name] = _Spooled(tensor.dtype, list(tensor.shape), spool.tell(), tensor.nbytes)
            spool.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    yield shard


def _write_shard(path: Path, shard: dict[str, _Spooled], spool: IO[bytes]) -> None:
    """The bytes that safetensors' own save_file gives, which would need the whole shard in memory."""
    order = sorted(shard, key=lambda name: (list(_DTYPES).index(shard[name].dtype), name))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in order:
        dtype, shape, _, size = shard[name]
        header[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in map(shard.__getitem__, order):
            spool.seek(entry.start)
            for done in range(0, entry.size, _CHUNK):
                file.write(spool.read(min(_CHUNK, entry.size - done)))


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
    except OSError as error:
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
