"""A causal language model in a folder or on the hub."""

import copy
import hashlib
import importlib.util
import inspect
import logging
import os
import re
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from bittrue.base.errors import BittrueError, warn
from bittrue.base.files import PathLike
from bittrue.base.results import digest
from bittrue.base.text import understood
from bittrue.checkpoints import reading, saved, shards
from bittrue.checkpoints.origin import Origin
from bittrue.compat import transformers as compat
from bittrue.compat.torch import convert
from bittrue.models.folders import Folder, first_line
from bittrue.models.restoring import restored
from bittrue.models.sources import Live, Source, names_causal, not_causal
from bittrue.models.streaming import Checkpoint
from bittrue.nn.state.paging import hollow, is_hollow
from bittrue.plans.configs.config import read_config
from bittrue.plans.stored import RECORD, SAVED, declared_plan, quantization_table, saved_plan, versioned
from bittrue.tasks.causal import CausalLM

_QUANTISER_TENSOR = re.compile(
    r"(weight|input|output|activation|quant|global|\.[qkv]|\.kv)_scale|[._]scales$|_(zero_point|g_idx|amax|packed)$"
)
_DERIVED = re.compile(r"(inv_freq|masked_bias|att(n|ention)\.bias|position_ids)$")  # which older checkpoints hold
_WEIGHTS = (shards.WEIGHTS, "pytorch_model.bin")  # as transformers looks
_ADAPTER = "adapter_config.json"
_SETTINGS = ("config.json", "hf_quant_config.json", _ADAPTER, "adapter_model.safetensors", "adapter_model.bin")
_ALIGNMENT = 64  # bytes, as torch allocates


def source_of(model: Any, trust_remote_code: bool, tokenizer: Any = None) -> Source:
    if isinstance(model, str | os.PathLike):
        return Hub(Folder(model, trust_remote_code), tokenizer)
    return Live(model, tokenizer)


def check_plain(source: Source) -> None:
    if source.stored:
        raise BittrueError(f"{source.name} is quantised already; give the model that it was made from.")


class Hub(Source):
    """The configuration loads at once, and the tokenizer and the weights when they are asked for."""

    def __init__(self, folder: Folder, tokenizer: Any = None) -> None:
        self.folder, self.name, self._tokenizer = folder, folder.name, tokenizer
        self.config = folder.configuration()
        with folder.explained("configuration"):
            table = quantization_table(folder.table("config.json") or {}, folder.table)
            for part in (self.config, self.config.get_text_config()):  # so that transformers builds an ordinary model
                vars(part).pop("quantization_config", None)
        with understood(self.name):
            declared = read_config(table) if table else None
        with folder.explained("configuration"):
            self.skeleton = self._skeleton()
        self._saved = versioned(folder.table, SAVED)
        if self._saved:
            self.stored, self.expanded = saved_plan(self._saved, self.structure), bool(self._saved.get("expanded"))
        elif declared:
            self._record, self.expanded = versioned(folder.table, RECORD), True
            with understood(self.name):
                self.stored = declared_plan(
                    Path(self.name).name, declared, CausalLM().scope(self.structure), self._record
                )

    @classmethod
    def plain(cls, name: PathLike, trust_remote_code: bool, tokenizer: Any = None) -> "Hub":
        check_plain(source := cls(Folder(name, trust_remote_code), tokenizer))
        return source

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None or self.folder.has_tokenizer

    @cached_property
    def tokenizer(self) -> Any:
        return self.folder.tokenizer(self.config) if self._tokenizer is None else self._tokenizer

    def _skeleton(self) -> Any:
        kinds = self.config.architectures or []
        known = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(self.config, "auto_map")
        if not ((names_causal(kinds) or not kinds) and known) or self.config.is_encoder_decoder:
            raise not_causal(self.name, f"it is a {', '.join(kinds) or self.config.model_type}")
        with torch.device("meta"):
            config = copy.deepcopy(self.config)
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=self.folder.trust)

    @property
    def _is_part(self) -> bool:
        """The language model of a larger one."""
        return type(self.skeleton.config) is not type(self.config)

    @cached_property
    def weight_files(self) -> list[Path]:
        """Fetched, if they are the hub's."""
        named = saved.WEIGHTS if self._saved else getattr(self.config, "transformers_weights", None)
        names = [each for name in ([named] if named else _WEIGHTS) for each in (name, shards.index_of(name))]
        with self.folder.explained("weights"):
            if not (first := next(filter(None, map(self.folder.file, names)), None)):
                if not self.folder.local:
                    compat.cached_file(self.name, names[0], required=True)  # which says why not
                raise FileNotFoundError(f"there is no {names[0]}")
            found = [first] if first.suffix != ".json" else compat.cached_files(self.name, shards.shard_names(first))
            return list(map(self.folder.watched, found))

    @cached_property
    def digest(self) -> str:
        """Of the content of its weights, its settings and any code of its own."""
        own = (
            Path(inspect.getfile(type(self.skeleton))).parent.glob("*.py") if compat.has_own_code(self.skeleton) else ()
        )
        beside = (self.weight_files[0].with_name(name) for name in (*_SETTINGS, RECORD, SAVED))
        found = []
        with self.folder.explained("weights"):
            for path in (*self.weight_files, *filter(Path.is_file, beside), *sorted(own)):
                with self.folder.watched(path).open("rb") as file:
                    found.append(hashlib.file_digest(file, "sha256").hexdigest())
        return digest(found)

    def check_unchanged(self) -> None:
        self.folder.check_unchanged()

    @property
    def can_stream(self) -> bool:  # type: ignore[override]
        return self.weight_files[0].suffix == ".safetensors" and not (self._saved or self.folder.file(_ADAPTER))

    def origin(self) -> Origin:
        whole = {"table": None} if self._is_part else {"unused": self._unused()}
        tokenizer = self.tokenizer if self.has_tokenizer else None
        return self.folder.origin(self.config, tokenizer=tokenizer, expanded=self.expanded, **whole)

    def _unused(self) -> dict[str, shards.Unread]:
        """Such as a layer for multi-token prediction, which transformers skips."""
        if self.weight_files[0].suffix != ".safetensors":
            return {}
        with self.folder.explained("weights"):
            tensors, wanted = shards.unread_tensors(self.weight_files), self.skeleton.state_dict()
            groups = compat.Conversions(self.skeleton, tensors).groups
        keys = (
            key for name, group in groups.items() if name not in wanted for key in group if not _DERIVED.search(key)
        )
        skipped = list(compat.skipped_tensors(self.skeleton))
        return {key: tensors[key] for key in keys if not self.stored or any(re.search(each, key) for each in skipped)}

    def load(self, device: str | None = None, streamed: bool = False) -> Any:
        """In float32, unless it was saved otherwise. If it is streamed, each block's matrices are read when it runs."""
        if self._saved:
            model = restored(self.folder, self._saved, None)[0]
        elif self.stored:
            build = self._streamed if streamed else self._expanded
            model = reading.read(self.folder.whole(), self.name, self.stored, self._record, build, streamed)
        elif self.folder.file(_ADAPTER):
            model = self._adapted()
        elif streamed:
            with self.folder.explained("weights"):
                model = self._streamed(shards.unread_tensors(self.weight_files))
        else:
            model = self._built(None)
        convert(model, partial(_placed, device=device or "cpu"))
        model.config.return_dict = model.config.get_text_config().return_dict = True
        self._try(model, streamed)
        return model

    def _try(self, model: Any, streamed: bool) -> None:
        try:
            with torch.no_grad():
                ids = torch.tensor([[5, 6, 7], [5, 6, 8]], device=model.device)
                first, second = model(ids, use_cache=False).logits[:, :2].float()
        except (RuntimeError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise BittrueError(f"{self.name} does not run: {first_line(error)}. Check its config.json.") from error
        if streamed and first.isnan().any():
            raise BittrueError(
                f"{self.name} predicts NaN when it is streamed, perhaps because a block reads the weights of another; "
                "pass --no-stream."
            )
        if (first - second).abs().max() > max(1e-3, 8 * torch.finfo(model.dtype).eps) * first.abs().max():
            raise not_causal(self.name, "its predictions depend on later tokens")

    def _adapted(self) -> Any:
        """With the adapter that lies beside its weights merged into them."""
        if importlib.util.find_spec("peft") is None or self.weight_files[0].suffix != ".safetensors":
            raise BittrueError(
                f"{self.name} holds an adapter beside its weights. Run `pip install peft` and save the weights as "
                f"safetensors, so that it can be merged; or take {_ADAPTER} out, to measure the model without it."
            )
        from peft import PeftModel

        with self.folder.explained("adapter"):
            model = self._expanded(shards.unread_tensors(self.weight_files))
            return PeftModel.from_pretrained(model, self.name).merge_and_unload().requires_grad_()

    def _expanded(self, tensors: dict[str, shards.Unread]) -> Any:
        return self._built({key: tensor.read() for key, tensor in tensors.items()})

    def _streamed(self, tensors: dict[str, shards.Unread]) -> Any:
        with self.folder.explained("weights"):
            checkpoint = Checkpoint(self.skeleton, tensors, self._check_finite)
            checkpoint.attach(model := self._built(checkpoint.outline()))
        return model

    def _built(self, tensors: dict[str, Tensor] | None) -> Any:
        """From these tensors, or else from its own files."""
        config = self.config.get_text_config() if self._is_part and tensors is not None else self.config
        options = {"config": copy.deepcopy(config), "dtype": torch.float32, "output_loading_info": True}
        options |= {"generation_config": self.folder.generation_settings(self.config), "ignore_mismatched_sizes": True}
        with self.folder.explained("weights"):
            if tensors is None:
                auto = transformers.AutoModelForCausalLM
                model, found = auto.from_pretrained(self.name, trust_remote_code=self.folder.trust, **options)
            else:  # transformers unties a head that is stored with other values than the embedding's
                model, found = type(self.skeleton).from_pretrained(None, state_dict=tensors, **options)
        self._check_fit(found)
        for name, parameter in model.named_parameters():
            if not is_hollow(parameter):
                self._check_finite(name, parameter)
        return model

    def _check_fit(self, found: dict[str, Any]) -> None:
        remedy = "Check that config.json belongs to these weights."
        for key, held, wanted in sorted(found["mismatched_keys"])[:1]:
            raise BittrueError(
                f"{self.name} holds {key} as {tuple(held)}, and the model needs {tuple(wanted)}. {remedy}"
            )
        unused = sorted(key for key in found["unexpected_keys"] if not _DERIVED.search(key))
        for key in unused:
            if _QUANTISER_TENSOR.search(key) or (self.stored and "scale" in key):
                raise BittrueError(
                    f"{self.name} holds the tensor {key}, which its quantization_config does not account for, so the "
                    f"model would run without it. {remedy}"
                )
        if missing := sorted(found["missing_keys"]):
            raise BittrueError(f"{self.name} lacks {len(missing)} weights, such as {missing[0]}; save it again whole.")
        if unused:
            self.warnings = (
                f"{self.name} holds {len(unused)} tensors that its model does not use, such as {unused[0]}. {remedy}",
            )
            warn(self.warnings[0])

    def _check_finite(self, name: str, weight: Tensor) -> None:
        if weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
            raise BittrueError(f"The weight {name} of {self.name} holds NaN or infinity; use a sound checkpoint.")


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
