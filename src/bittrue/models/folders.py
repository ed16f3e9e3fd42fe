"""A model's files, in a folder or on the hub; and one message that says why they cannot be had."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub import is_offline_mode, snapshot_download

from bittrue.base.errors import BittrueError
from bittrue.base.files import PathLike, path_of
from bittrue.base.text import located, read_json
from bittrue.checkpoints.origin import PROCESSORS, Origin, table_of
from bittrue.checkpoints.shards import stamp_of
from bittrue.compat.transformers import cached_file
from bittrue.plans.structure.decoder import check_limits
from bittrue.plans.structure.locating import HUB_NAME


class Folder:
    def __init__(self, given: PathLike, trust_remote_code: bool = False) -> None:
        path = path_of(given)
        self.local, self.trust = path.is_dir(), trust_remote_code
        self.name = str(path) if self.local else os.fspath(given)
        if not self.local and (path.exists() or not HUB_NAME.fullmatch(self.name)):
            raise BittrueError(f"There is no folder {given}; give a model's folder, or a hub name such as org/model.")
        self._stamps: dict[Path, tuple[int, ...]] = {}

    def file(self, name: str) -> Path | None:
        """Fetched, if it is the hub's."""
        with self.explained("files"):
            found = cached_file(self.name, name)
        return found and self.watched(found)

    def table(self, name: str) -> dict[str, Any] | None:
        return read_json(path) if (path := self.file(name)) else None

    def watched(self, path: Path) -> Path:
        self._stamps.setdefault(path, stamp_of(path))
        return path

    def check_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if not path.exists() or stamp_of(path) != stamp:
                raise BittrueError(f"{path} changed while it was in use; run again, and leave it alone.")

    def whole(self) -> Path:
        """The folder that holds its tensors and its settings."""
        if self.local:
            return Path(self.name)
        with self.explained("weights"):
            wanted = ["*.safetensors", "*.json", "gpu.toml"]
            return Path(snapshot_download(self.name, allow_patterns=wanted, ignore_patterns="*/*"))

    def configuration(self) -> Any:
        if self.local and not self.file("config.json"):
            raise BittrueError(f"{self.name} has no config.json; give a folder written by save_pretrained.")
        with self.explained("configuration"):
            path = cached_file(self.name, "config.json", required=True)
            assert path
            with located(self.name):
                check_limits(table := read_json(path))
            try:
                json.loads(path.read_text("utf-8"))
            except ValueError:  # transformers reads neither a byte order mark nor UTF-16
                return transformers.AutoConfig.for_model(**table)
            return transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=self.trust)

    def generation_settings(self, config: Any) -> Any:
        with self.explained("generation settings"):
            table, settings = self.table("generation_config.json"), transformers.GenerationConfig
            return settings.from_model_config(config) if table is None else settings.from_dict(table)

    @cached_property
    def has_tokenizer(self) -> bool:
        return any(map(self.file, ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")))

    def tokenizer(self, config: Any) -> Any:
        with self.explained("tokenizer"):
            found = transformers.AutoTokenizer.from_pretrained(self.name, config=config, trust_remote_code=self.trust)
        if not found("The text", add_special_tokens=False).input_ids or len(found) < 16:
            raise BittrueError(f"{self.name} has no usable tokenizer; save one there with tokenizer.save_pretrained.")
        return found

    def origin(self, config: Any, **more: Any) -> Origin:
        processors = {name: path.read_bytes() for name in PROCESSORS if (path := self.file(name))}
        settings = {"table": self.table("config.json"), "read_as": table_of(config), "saved_as": config.dtype}
        return Origin(self.name, processors=processors, **settings | more)

    @contextmanager
    def explained(self, part: str) -> Iterator[None]:
        try:
            yield
        except (BittrueError, MemoryError):
            raise
        except Exception as error:  # transformers, tokenizers and safetensors raise every kind
            raise BittrueError(self._diagnosis(part, error)) from error

    def _diagnosis(self, part: str, error: BaseException) -> str:
        chain = [error]
        while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
            chain.append(cause)
        statuses = {getattr(getattr(link, "response", None), "status_code", None) for link in chain}
        if "trust_remote_code" in str(error):
            return f"{self.name} needs its own code to be run. Read that code, then pass --trust-remote-code."
        if any(isinstance(link, hub_errors.GatedRepoError) for link in chain):
            return f"{self.name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        if statuses & {401, 403, 404}:
            return (
                f"{self.name} is no folder, and the hub offers no such model. Check the name, or run `hf auth login`."
            )
        unreachable = any(
            re.search("Connect|Timeout|LocalEntryNotFound|Offline", type(link).__name__) for link in chain
        )
        if not self.local and (unreachable or is_offline_mode()):
            return f"{self.name} is not on this machine, and the hub cannot be reached. Go online, or give a folder."
        return f"Cannot load the {part} of {self.name}: {first_line(error)}. Check that its files are whole."


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
