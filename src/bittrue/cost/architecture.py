"""A transformer's shapes, read from its config.json alone."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bittrue.base import names
from bittrue.base.errors import BittrueError, check_count
from bittrue.base.text import located, read_json
from bittrue.cost.operators.attention import Heads
from bittrue.cost.operators.experts import Experts

Source = Mapping[str, Any] | Path | str

# Decoders whose every layer is attention and then a gated MLP or gated experts.
_GATED = (
    *("llama", "mistral", "ministral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gpt_oss"),
    *("deepseek_v2", "deepseek_v3", "kimi_k2", "gemma", "gemma2", "gemma3_text", "phi3", "granite"),
    *("olmo", "olmo2", "olmoe", "smollm3"),
)
_UNGATED = ("gpt2", "gpt_neox", "opt", "phi", "starcoder2")
_SYNONYMS = {
    "hidden_size": ("n_embd",),
    "num_hidden_layers": ("n_layer",),
    "num_attention_heads": ("n_head",),
    "intermediate_size": ("n_inner", "ffn_dim"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
}
_TIED_BY_DEFAULT = ("gemma", "gemma2", "gemma3_text", "gpt2", "opt", "starcoder2", "smollm3")
_WINDOW_PERIODS = {"gemma2": 2, "gemma3_text": 6, "gpt_oss": 2}  # the last layer of each period has no window
_MOST_LAYERS = 1024


@dataclass(frozen=True)
class Linear:
    """`split` says how tensor parallelism divides it: by "n", by "k", by "kv" heads, or not at all ("")."""

    name: str  # within its layer, as transformers names it
    n: int
    k: int
    split: str
    input: str = ""  # linears that share an input, and a format, run as one GEMM
    op: str = "linear"


@dataclass(frozen=True)
class Layer:
    heads: Heads
    linears: tuple[Linear, ...]
    experts: Experts | None


@dataclass(frozen=True)
class Model:
    hidden: int
    vocabulary: int
    tied: bool
    layers: tuple[Layer, ...]
    kept_wide: tuple[str, ...]  # globs for the modules that the checkpoint leaves unquantised

    @property
    def heads(self) -> Heads:
        return self.layers[0].heads

    @property
    def experts(self) -> Experts | None:
        return next((layer.experts for layer in self.layers if layer.experts), None)

    @property
    def parameters(self) -> int:
        """In the weight matrices and the embeddings."""
        dense = sum(linear.n * linear.k for layer in self.layers for linear in layer.linears)
        routed = sum(int(layer.experts.count * layer.experts.weights) for layer in self.layers if layer.experts)
        return dense + routed + (2 - self.tied) * self.vocabulary * self.hidden


def read_model(source: Source) -> Model:
    """From a configuration itself, a config.json, a folder that holds one, or a hub name."""
    if isinstance(source, Mapping):
        return _Config(source).model()
    if not isinstance(source, str | Path):
        raise BittrueError(f"model={source!r} is not allowed; give a hub name, a folder, a config.json or its dict.")
    path = _locate(source)
    config = read_json(path)
    with located(str(path)):
        return _Config(config).model()


def _locate(source: Path | str) -> Path:
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            found = sorted((file for file in path.iterdir() if file.name.lower() == "config.json"), reverse=True)
            if not found:
                raise BittrueError(f"{source} has no config.json; give a model's folder.")
            return found[0]
        if path.exists():
            return path
    except OSError as error:
        raise BittrueError(f"Cannot read {source}: {error.strerror}. Give a model's folder or config.json.") from None
    name = str(source)
    if isinstance(source, Path) or name.lower().endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise BittrueError(f"There is no {source}; give a folder, a config.json, or a hub name such as org/model.")
    return _download(name)


def _download(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except errors.GatedRepoError:
        reason = "is gated. Accept its terms on huggingface.co, then run `hf auth login`"
    except errors.LocalEntryNotFoundError:
        reason = "is not on this machine, and the hub did not supply it. Check the name and the network"
    except Exception:  # the hub's client raises its own kinds, and its HTTP library's
        reason = "is no folder, and the hub offers no config.json under that name. Check the name"
    raise BittrueError(f"{name} {reason}, or give the path of its config.json.")


class _Config:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config, kind = config, config.get("model_type")
        if (found := names.find(kind, {name: name for name in (*_GATED, *_UNGATED)})) is None:
            raise names.unknown("architecture (model_type)", kind, sorted((*_GATED, *_UNGATED)))
        self.kind = found
        self.hidden = self.size("hidden_size")

    def size(self, key: str, default: int | None = None, most: int = 1 << 24) -> int:
        """A missing key gives `default`, or is refused where there is none."""
        for name in (key, *_SYNONYMS.get(key, ())):
            if (value := self.config.get(name)) is not None:
                check_count(name, value, 0 if default == 0 else 1, most)
                return int(value)
        if default is None:
            raise BittrueError(f"the configuration has no {key}; give the model's whole config.json.")
        return default

    def listed(self, table: object, key: str) -> list[Any]:
        found = table.get(key) if isinstance(table, Mapping) else None
        if not isinstance(found, list | tuple | None):
            raise BittrueError(f"{key}={found!r} is not allowed; give a list.")
        return list(found or ())

    def model(self) -> Model:
        count = self.size("num_hidden_layers", most=_MOST_LAYERS)
        layers = tuple(self.layer(index, window) for index, window in enumerate(self.windows(count)))
        tied = bool(self.config.get("tie_word_embeddings", self.kind in _TIED_BY_DEFAULT))
        kept = tuple(map(str, self.listed(self.config.get("quantization_config"), "modules_to_not_convert")))
        return Model(self.hidden, self.size("vocab_size"), tied, layers, kept)

    def windows(self, count: int) -> list[int]:
        qwen = self.kind.startswith("qwen")
        window = self.size("sliding_window", 0) if self.config.get("use_sliding_window", not qwen) else 0
        if kinds := self.listed(self.config, "layer_types"):
            if len(kinds) != count or any(kind not in ("sliding_attention", "full_attention") for kind in kinds):
                raise BittrueError(f"layer_types must give sliding_attention or full_attention for {count} layers.")
            return [window * (kind == "sliding_attention") for kind in kinds]
        period = self.size("sliding_window_pattern", _WINDOW_PERIODS.get(self.kind, count + 1))
        first = self.size("max_window_layers", 0)
        return [window * (index >= first and (index + 1) % period > 0) for index in range(count)]

    def layer(self, index: int, window: int) -> Layer:
        heads, linears = self.latent_attention() if self.size("kv_lora_rank", 0) else self.attention(window)
        count, config = self.size("num_experts", 0), self.config
        routed = (
            count and index >= self.size("first_k_dense_replace", 0) and index % self.size("moe_layer_freq", 1) == 0
        )
        if (
            not routed
            or (index + 1) % self.size("decoder_sparse_step", 1)
            or index in self.listed(config, "mlp_only_layers")
        ):
            width = self.size("intermediate_size", 4 * self.hidden if self.kind == "gpt2" else None)
            return Layer(heads, (*linears, *self.mlp("mlp", width)), None)
        width = self.size("moe_intermediate_size", 0) or self.size("intermediate_size")
        experts = Experts(self.hidden, width, count, self.size("num_experts_per_tok", most=count))
        linears.append(
            Linear("mlp.router" if self.kind == "gpt_oss" else "mlp.gate", count, self.hidden, "", op="router")
        )
        if shared := self.size("n_shared_experts", 0) * width:
            linears += self.mlp("mlp.shared_experts", shared)
        if shared := self.size("shared_expert_intermediate_size", 0):
            linears += self.mlp("mlp.shared_expert", shared)
        return Layer(heads, tuple(linears), experts)

    def mlp(self, name: str, width: int) -> list[Linear]:
        inputs = ("gate_proj", "up_proj") if self.kind in _GATED else ("up_proj",)
        first = [Linear(f"{name}.{projection}", width, self.hidden, "n", name) for projection in inputs]
        return [*first, Linear(f"{name}.down_proj", self.hidden, width, "k")]

    def attention(self, window: int) -> tuple[Heads, list[Linear]]:
        heads = self.size("num_attention_heads")
        kv_heads, dim = self.size("num_key_value_heads", heads), self.size("head_dim", self.hidden // heads)
        if heads % kv_heads or not dim:
            raise BittrueError(f"{heads} heads of {dim} cannot share {kv_heads} key heads; check the configuration.")
        return Heads(heads, kv_heads, dim, dim, window), [
            Linear("self_attn.q_proj", heads * dim, self.hidden, "n", "tokens"),
            Linear("self_attn.k_proj", kv_heads * dim, self.hidden, "kv", "tokens"),
            Linear("self_attn.v_proj", kv_heads * dim, self.hidden, "kv", "tokens"),
            Linear("self_attn.o_proj", self.hidden, heads * dim, "k"),
        ]

    def latent_attention(self) -> tuple[Heads, list[Linear]]:
        heads, latent, rank = self.size("num_attention_heads"), self.size("kv_lora_rank"), self.size("q_lora_rank", 0)
        plain, rope, value = map(self.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        queries = [Linear("self_attn.q_proj", heads * (plain + rope), self.hidden, "n")]
        if rank:
            queries = [
                Linear("self_attn.q_a_proj", rank, self.hidden, "", "tokens"),
                Linear("self_attn.q_b_proj", heads * (plain + rope), rank, "n"),
            ]
        return Heads(heads, heads, plain + rope, value, 0, latent, rope), [
            *queries,
            Linear("self_attn.kv_a_proj_with_mqa", latent + rope, self.hidden, "", "tokens"),
            Linear("self_attn.kv_b_proj", heads * (plain + value), latent, "n"),
            Linear("self_attn.o_proj", self.hidden, heads * value, "k"),
        ]
