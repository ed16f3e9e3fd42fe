"""The files of a checkpoint's folder: JSON, and shards of safetensors."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from bittrue.base.errors import BittrueError
from bittrue.base.text import read_json

WEIGHTS = "model.safetensors"
SHARD_BYTES = 5 * 10**9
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


def index_of(weights: str) -> str:
    return f"{weights}.index.json"


def shard_names(index: Path) -> list[str]:
    homes = read_json(index).get("weight_map")
    names = sorted(set(map(str, homes.values()))) if isinstance(homes, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise BittrueError(f"The weight_map of {index} must name files beside it; fetch it again.")
    return names


def read_tensors(folder: Path, weights: str = WEIGHTS) -> dict[str, Tensor]:
    sharded = not (folder / weights).is_file() and (folder / index_of(weights)).is_file()
    names = shard_names(folder / index_of(weights)) if sharded else [weights]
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
            stamp = stamp_of(path)
            for key in file.keys():  # noqa: SIM118
                found[key] = Unread(tuple(file.get_slice(key).get_shape()), partial(_read_one, path, stamp, key))
    return found


def _read_one(path: Path, stamp: tuple[int, ...], key: str) -> Tensor:
    """The file is mapped anew each time, so that its pages go when the tensor does."""
    try:
        if stamp_of(path) != stamp:
            raise BittrueError(f"{path} changed while it was being streamed; run again, and leave it alone.")
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
    except (OSError, SafetensorError) as error:
        raise _unread(path, error) from None
    return tensor


def stamp_of(path: Path) -> tuple[int, ...]:
    """It changes when the file is written to or replaced."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ino


def _unread(path: Path, error: Exception) -> BittrueError:
    return BittrueError(f"Cannot load the weights in {path}: {error}. Check that it is whole.")


def write_tensors(
    folder: Path, layers: Iterable[dict[str, Tensor]], shard_bytes: float, weights: str = WEIGHTS
) -> None:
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
        name = weights if len(shards) == 1 else weights.replace(".", f"-{number + 1:05}-of-{len(shards):05}.")
        (folder / f"{number}.part").rename(folder / name)
        homes |= dict.fromkeys(names, name)
    if len(shards) > 1:
        write_json(folder / index_of(weights), {"metadata": {"total_size": total}, "weight_map": homes})


class _Spooled(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    start: int
    size: int


def _shards(layers: Iterable[dict[str, Tensor]], limit: float, spool: IO[bytes]) -> Iterator[dict[str, _Spooled]]:
    shard: dict[str, _Spooled] = {}
    for layer in layers:
        if shard and spool.tell() + sum(tensor.nbytes for tensor in layer.values()) > limit:
            yield shard
            shard = {}
            spool.seek(0)
        for name, tensor in layer.items():
            if tensor.dtype not in _DTYPES:
                raise BittrueError(f"The tensor {name} is {tensor.dtype}, which a checkpoint cannot hold; convert it.")
            shard[name] = _Spooled(tensor.dtype, list(tensor.shape), spool.tell(), tensor.nbytes)
            spool.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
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


def narrowest(tensor: Tensor, preferred: torch.dtype = torch.bfloat16) -> Tensor:
    """In 16 bits if that loses nothing."""
    for dtype in (preferred, torch.bfloat16, torch.float16) if tensor.is_floating_point() else ():
        if tensor.element_size() > 1 and torch.equal((narrow := tensor.to(dtype)).to(tensor.dtype), tensor):
            return narrow
    return tensor
