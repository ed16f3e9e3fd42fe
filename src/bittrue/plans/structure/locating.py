"""Finding a model's JSON files, without its weights."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bittrue.base.errors import BittrueError
from bittrue.base.files import path_of
from bittrue.base.text import read_json

HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/[\w.-]{1,96})?")
Table = Mapping[str, Any]


@dataclass(frozen=True)
class Located:
    place: str  # for refusals
    config: Table
    beside: Callable[[str], Table | None]  # reads the JSON file of that name, if there is one


def locate(model: Table | Path | str) -> Located:
    """From a configuration itself, a config.json, a folder that holds one, or a hub name."""
    if isinstance(model, Mapping):
        return Located("The configuration", model, lambda _: None)
    path = path_of(model)
    if path.is_dir():
        found = sorted((file for file in path.glob("*") if file.name.lower() == "config.json"), reverse=True)
        if not found:
            raise BittrueError(f"{model} has no config.json; give a model's folder.")
        path = found[0]
    if path.exists():
        own = path.name.lower() == "config.json"  # The files around any other may be another model's.
        return Located(str(path), read_json(path), lambda name: _read(path.with_name(name)) if own else None)
    if isinstance(model, Path) or model.lower().endswith(".json") or not HUB_NAME.fullmatch(model):
        raise BittrueError(f"There is no {model}; give a folder, a config.json, or a hub name such as org/model.")
    return Located(model, read_json(_download(model, "config.json")), lambda name: _from_hub(model, name))


def _read(path: Path) -> Table | None:
    return read_json(path) if path.is_file() else None


def _from_hub(model: str, name: str) -> Table | None:
    try:
        path = _download(model, name)
    except BittrueError:
        return None
    return _read(path)


def _download(model: str, name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except errors.GatedRepoError:
        reason = "is gated. Accept its terms on huggingface.co, then run `hf auth login`"
    except errors.LocalEntryNotFoundError:
        reason = "is not on this machine, and the hub did not supply it. Check the name and the network"
    except Exception:  # the hub's client raises its own kinds, and its HTTP library's
        reason = f"is no folder, and the hub offers no {name} under that name. Check the name"
    raise BittrueError(f"{model} {reason}, or give the path of its {name}.")
