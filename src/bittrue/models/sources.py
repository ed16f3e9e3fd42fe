"""Opening a causal language model, or saying in one message why that cannot be done."""

import copy
import hashlib
import inspect
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub import is_offline_mode, snapshot_download
from torch import Tensor

from bittrue.base.errors import BittrueError
from bittrue.base.text import read_json
from bittrue.checkpoints import reading
from bittrue.checkpoints import shards as files
from bittrue.checkpoints.dialects.known import Dialect, dialect_of
from bittrue.models.streaming import Checkpoint
from bittrue.nn.state.paging import hollow, is_hollow
from bittrue.workflows.runs.store import digest

_QUANTISER_TENSOR = re.compile(
    r"(weight|input|output|activation|quant|global|\.[qkv]|\.kv)_scale|[._]scales$|_(zero_point|g_idx|amax|packed)$"
)
_WEIGHTS = (files.WEIGHTS, files.INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")  # as transformers looks
_SETTINGS = ("config.json", "hf_quant_config.json", "adapter_config.json", "adapter_model.safetensors")
_ALIGNMENT = 64  # bytes, as torch allocates


def load(model: str | Path, *, trust_remote_code: bool = False) -> Any:
    """A causal language model in float32, from a hub name or a folder.

    A quantised checkpoint comes with its weights expanded, and `emulate` runs it with its stored codes and scales.
    """
    if not isinstance(model, str | Path):
        raise BittrueError(f"load takes a hub name or a folder, not {type(model).__name__}; pass a model to emulate.")
    return Source(str(model), trust_remote_code, quantised=True).load()


class Source:
    """A hub name or a folder. The configuration loads at once, and the tokenizer and the weights when asked for."""

    def __init__(self, name: str, trust_remote_code: bool = False, *, quantised: bool = False) -> None:
        """`quantised` says whether a quantised checkpoint will do."""
        folder = Path(name).expanduser()
        self.name, self._trust = str(folder) if folder.is_dir() else name, trust_remote_code
        if folder.is_dir():
            if not (folder / "config.json").is_file():
                raise BittrueError(f"{name} has no config.json; give a folder written by save_pretrained.")
        elif folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise BittrueError(f"There is no folder {name}; give a model's folder, or a hub name such as org/model.")
        with self._explained("configuration"):
            self.config = self._configuration()
        self.saved_as: torch.dtype | None = self.config.dtype
        self.dialect = self._dialect()  # None unless it is quantised
        if self.dialect and not quantised:
            raise BittrueError(f"{name} is quantised already; give the model that it was made from.")
        self.skeleton = self._skeleton()
        self.parameters: int = sum(parameter.numel() for parameter in self.skeleton.parameters())

    @cached_property
    def tokenizer(self) -> Any:
        with self._explained("tokenizer"):
            found = transformers.AutoTokenizer.from_pretrained(
                self.name, config=self.config, trust_remote_code=self._trust
            )
        if not found("The text", add_special_tokens=False).input_ids or len(found) < 16:
            raise BittrueError(f"{self.name} has no usable tokenizer; save one there with tokenizer.save_pretrained.")
        return found

    def check_ids(self, ids: list[int]) -> list[int]:
        if max(ids) >= self.skeleton.get_input_embeddings().num_embeddings:
            raise BittrueError(f"The tokenizer of {self.name} has more tokens than the model; save the right one.")
        return ids

    @property
    def longest_window(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def _configuration(self) -> Any:
        if (path := Path(self.name, "config.json")).is_file():
            table = read_json(path)
            try:
                json.loads(path.read_text("utf-8"))
            except ValueError:  # transformers reads neither a byte order mark nor UTF-16
                return transformers.AutoConfig.for_model(**table)
        return transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=self._trust)

    def _dialect(self) -> Dialect | None:
        """Takes the quantisation out of the configuration, so that transformers builds an ordinary model."""
        tables = [vars(part).pop("quantization_config", None) for part in (self.config, self.config.get_text_config())]
        if not (table := tables[0] or tables[1]):
            with suppress(OSError):  # Older ModelOpt checkpoints have this file only.
                beside = transformers.utils.cached_file(self.name, "hf_quant_config.json")
                table = beside and {"quant_method": "modelopt"} | read_json(Path(beside))
        with reading.understood(self.name):
            return dialect_of(table) if table else None

    def _skeleton(self) -> Any:
        """The model without its weights."""
        kinds = self.config.architectures or []
        causal = any(re.search("CausalLM|LMHead|ConditionalGeneration", kind) for kind in kinds) or not kinds
        known = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(self.config, "auto_map")
        if not (causal and known) or self.config.is_encoder_decoder:
            raise self._not_causal(f"it is a {', '.join(kinds) or self.config.model_type}")
        with self._explained("configuration"), torch.device("meta"):
            config = copy.deepcopy(self.config)
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=self._trust)

    @cached_property
    def weight_files(self) -> list[Path]:
        """Fetched, if they are the hub's."""
        named = getattr(self.config, "transformers_weights", None)
        with self._explained("weights"):
            if not (first := next(filter(None, map(self._file, [named] if named else _WEIGHTS)), None)):
                if not os.path.isdir(self.name):
                    transformers.utils.cached_file(self.name, named or files.WEIGHTS)  # which says why not
                raise FileNotFoundError(f"there is no {named or files.WEIGHTS}")
            if first.suffix != ".json":
                return [first]
            return list(map(Path, transformers.utils.hub.cached_files(self.name, files.shard_names(first))))

    @cached_property
    def digest(self) -> str:
        """Of the content of its weights, its settings and any code of its own."""
        own = Path(inspect.getfile(type(self.skeleton))).parent.glob("*.py") if self.skeleton._auto_class else ()
        record = self._file(files.RECORD) if self.dialect else None
        settings = [path for name in _SETTINGS if (path := self.weight_files[0].with_name(name)).is_file()]
        found = []
        with self._explained("weights"):
            for path in (*self.weight_files, *settings, *filter(None, [record]), *sorted(own)):
                with path.open("rb") as file:
                    found.append(hashlib.file_digest(file, "sha256").hexdigest())
        return digest(found)

    def _file(self, name: str) -> Path | None:
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        found = transformers.utils.cached_file(self.name, name, **lenient)
        return Path(found) if found else None

    @property
    def can_stream(self) -> bool:
        return self.weight_files[0].suffix == ".safetensors"

    def load(self, device: str = "cpu", streamed: bool = False) -> Any:
        """The model in float32. If it is streamed, each block's matrices are read when that block runs."""
        folder = Path(self.name)
        if self.dialect:
            if not folder.is_dir():
                with self._explained("weights"):
                    wanted = ["*.safetensors", "*.json"]
                    folder = Path(snapshot_download(self.name, allow_patterns=wanted, ignore_patterns="*/*"))
            build = partial(self._streamed if streamed else self._expanded, folder)
            model = reading.read(folder, self.name, self.dialect, build, streamed)
        elif streamed:
            with self._explained("weights"):
                model = self._streamed(folder, files.unread_tensors(self.weight_files))
        else:
            model = self._built(folder, None)
        model._apply(partial(_placed, device=device))
        with torch.no_grad():
            first, second = model(torch.tensor([[5, 6, 7], [5, 6, 8]], device=device), use_cache=False).logits[:, :2]
        if streamed and first.isnan().any():
            raise BittrueError(
                f"{self.name} predicts NaN when it is streamed, perhaps because a block reads the weights of another; "
                "pass --no-stream."
            )
        if (first - second).abs().max() > 1e-3 * first.abs().max():
            raise self._not_causal("its predictions depend on later tokens")
        return model

    def _expanded(self, folder: Path, tensors: dict[str, files.Unread]) -> Any:
        return self._built(folder, {key: tensor.read() for key, tensor in tensors.items()})

    def _streamed(self, folder: Path, tensors: dict[str, files.Unread]) -> Any:
        with self._explained("weights"):
            checkpoint = Checkpoint(self.skeleton, tensors, self._check_finite)
            checkpoint.attach(model := self._built(folder, checkpoint.outline()))
        return model

    def _built(self, folder: Path, tensors: dict[str, Tensor] | None) -> Any:
        """From these tensors, or else from its own files."""
        options = {"config": copy.deepcopy(self.config), "dtype": torch.float32, "output_loading_info": True}
        if folder.is_dir():
            with self._explained("generation settings"):
                settings, path = transformers.GenerationConfig, folder / "generation_config.json"
                own = settings.from_dict(read_json(path)) if path.is_file() else settings.from_model_config(self.config)
            options["generation_config"] = own
        with self._explained("weights"):
            if tensors is None:
                model, found = transformers.AutoModelForCausalLM.from_pretrained(
                    self.name, trust_remote_code=self._trust, **options
                )
            else:  # transformers unties a head that is stored with other values than the embedding's
                if type(self.skeleton.config) is not type(self.config):  # the language model of a larger one
                    options["config"] = copy.deepcopy(self.config.get_text_config())
                model, found = type(self.skeleton).from_pretrained(None, state_dict=tensors, **options)
        for key in sorted(found["unexpected_keys"]):
            if _QUANTISER_TENSOR.search(key) or (self.dialect and "scale" in key):
                raise BittrueError(
                    f"{self.name} holds the tensor {key}, which its quantization_config does not account for, so the "
                    "model would run without it. Check that config.json belongs to these weights."
                )
        if missing := sorted(found["missing_keys"]):
            raise BittrueError(f"{self.name} lacks {len(missing)} weights, such as {missing[0]}; save it again whole.")
        for name, parameter in model.named_parameters():
            if not is_hollow(parameter):
                self._check_finite(name, parameter)
        return model

    def _check_finite(self, name: str, weight: Tensor) -> None:
        if weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
            raise BittrueError(f"The weight {name} of {self.name} holds NaN or infinity; use a sound checkpoint.")

    def _not_causal(self, why: str) -> BittrueError:
        return BittrueError(f"{self.name} is not a causal language model: {why}. Use bt.emulate for other models.")

    @contextmanager
    def _explained(self, part: str) -> Iterator[None]:
        try:
            yield
        except BittrueError:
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
        if not os.path.isdir(self.name) and (unreachable or is_offline_mode()):
            return f"{self.name} is not on this machine, and the hub cannot be reached. Go online, or give a folder."
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        return f"Cannot load the {part} of {self.name}: {reason}. Check that its files are whole."


def inputs_for(model: Any, ids: list[int]) -> dict[str, Any]:
    """The arguments that run one window, on the model's device."""
    return {"input_ids": torch.tensor([ids], device=model.device), "use_cache": False}


def _placed(tensor: Tensor, device: str) -> Tensor:
    """A weight that is mapped from its file may start anywhere, and a BLAS may choose its kernel by that."""
    if is_hollow(tensor) and tensor.is_floating_point() and tensor[(0,) * tensor.ndim].isnan():
        return hollow(tensor.shape, device)
    return tensor.to(device, copy=tensor.data_ptr() % _ALIGNMENT > 0)


def quieten() -> None:
    """Keep transformers' advice out of a command's output, and its progress bars out of logs."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for chatty in ("huggingface_hub", "torchao", "torch.utils._pytree"):  # transformers imports torchao if it can
        logging.getLogger(chatty).setLevel(logging.ERROR)
    if not os.isatty(2):
        transformers.logging.disable_progress_bar()
