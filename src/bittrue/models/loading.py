"""Opening a causal language model, or saying in one message why that cannot be done."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub import is_offline_mode

from bittrue.errors import BittrueError


class Source:
    """A hub name or a folder. The configuration and the tokenizer load at once, and the weights when asked for."""

    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        folder = Path(name).expanduser()
        self.name, self._trust = str(folder) if folder.is_dir() else name, trust_remote_code
        if folder.is_dir():
            if not (folder / "config.json").is_file():
                raise BittrueError(f"{name} has no config.json; give a folder written by save_pretrained.")
        elif folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise BittrueError(f"There is no folder {name}; give a model's folder, or a hub name such as org/model.")
        with self._explained("configuration"):
            self.config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=self._trust)
        if getattr(self.config, "quantization_config", None):
            raise BittrueError(f"{name} is quantised already; give the model that it was made from.")
        self.parameters = self._count_parameters()
        with self._explained("tokenizer"):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=self._trust)
        if not self.tokenizer("The text", add_special_tokens=False).input_ids or len(self.tokenizer) < 16:
            raise BittrueError(f"{name} has no usable tokenizer; save one there with tokenizer.save_pretrained.")

    @property
    def longest_window(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def _count_parameters(self) -> int:
        kinds = self.config.architectures or []
        causal = any(re.search("CausalLM|LMHead|ConditionalGeneration", kind) for kind in kinds) or not kinds
        known = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(self.config, "auto_map")
        if not (causal and known) or self.config.is_encoder_decoder:
            raise self._not_causal(f"it is a {', '.join(kinds) or self.config.model_type}")
        with self._explained("configuration"), torch.device("meta"):
            skeleton = transformers.AutoModelForCausalLM.from_config(self.config, trust_remote_code=self._trust)
        return sum(parameter.numel() for parameter in skeleton.parameters())

    def load(self) -> Any:
        """The model in float32."""
        with self._explained("weights"):
            model, found = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, dtype=torch.float32, trust_remote_code=self._trust, output_loading_info=True
            )
        if missing := sorted(found["missing_keys"]):
            raise BittrueError(f"{self.name} lacks {len(missing)} weights, such as {missing[0]}; save it again whole.")
        for name, parameter in model.named_parameters():
            if parameter.numel() and not torch.stack(parameter.aminmax()).isfinite().all():
                raise BittrueError(f"The weight {name} of {self.name} holds NaN or infinity; use a sound checkpoint.")
        with torch.no_grad():
            first, second = (model(torch.tensor([[5, 6, last]]), use_cache=False).logits[0, :2] for last in (7, 8))
        if (first - second).abs().max() > 1e-3 * first.abs().max():
            raise self._not_causal("its predictions depend on later tokens")
        return model

    def _not_causal(self, why: str) -> BittrueError:
        return BittrueError(f"{self.name} is not a causal language model: {why}. Use bt.emulate for other models.")

    @contextmanager
    def _explained(self, part: str) -> Iterator[None]:
        try:
            yield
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


def free_memory() -> int:
    """Bytes, within a container's limit if there is one."""
    free = int(psutil.virtual_memory().available)
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
    return free


def quieten() -> None:
    """Keep transformers' advice out of a command's output, and its progress bars out of logs."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for chatty in ("huggingface_hub", "torchao", "torch.utils._pytree"):  # transformers imports torchao if it can
        logging.getLogger(chatty).setLevel(logging.ERROR)
    if not os.isatty(2):
        transformers.logging.disable_progress_bar()
