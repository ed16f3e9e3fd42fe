"""One training step's time and memory."""

from dataclasses import dataclass
from pathlib import Path

from bittrue.base import names
from bittrue.base.errors import BittrueError
from bittrue.cost.architecture import Source
from bittrue.cost.estimate import STREAMING_EFFICIENCY, Estimate, check_sizes, labels, largest
from bittrue.cost.operators import collectives
from bittrue.cost.serving.forward import Forward, Pass
from bittrue.cost.serving.layout import Layout, Shard, encode, usable_bytes
from bittrue.recipes.recipe import Recipe

_GRADIENT_BYTES = 4
_OPTIMIZER_BYTES = 12  # Adam's two moments and the master weight, in FP32
_ATTENTION_BACKWARD = 2.5  # five products against the forward pass's two


@dataclass(frozen=True, kw_only=True)
class TrainingEstimate(Estimate):
    parts: dict[str, float]  # seconds, which add up
    memory: dict[str, float]  # bytes on the fullest GPU
    usable_bytes: float
    tokens_per_second: float
    peak_share: float  # the time that the model's own arithmetic would take at the peak, over the step's
    layout: Layout
    gpus: int


def train(
    model: Source,
    *,
    gpu: Path | str,
    recipe: Recipe | Path | str,
    seq_len: int,
    batch: int,
    micro_batch: int = 1,
    tp: int = 1,
    pp: int = 1,
    ep: int = 1,
    dp: int = 1,
    recompute: bool = False,
    all_reduce: str = "auto",
) -> TrainingEstimate:
    """One Adam step over `batch` sequences on tp x pp x dp GPUs, with the optimizer's state divided among the `dp`.

    With `recompute`, only each layer's input is kept, and its forward pass runs twice.
    """
    check_sizes(seq_len=seq_len, batch=batch, micro_batch=micro_batch, dp=dp)
    encoded, layout = encode(model, gpu, recipe), Layout(tp, pp, ep, dp)
    chip, algorithm = encoded.chip, names.choose("all-reduce algorithm", all_reduce, collectives.ALGORITHMS)
    collectives.check_algorithm(chip, algorithm)
    layout.check(encoded.model)
    microbatches, left = divmod(batch, micro_batch * dp)
    if left:
        raise BittrueError(f"batch={batch} is not a multiple of micro_batch x dp = {micro_batch * dp}; make it one.")
    expert_gpus = ep if ep > 1 else tp  # hold one copy of a layer's experts
    shard, copies = Shard(encoded, layout, expert_gpus), (dp, layout.stage_gpus // expert_gpus)
    parameters, tokens = shard.weights(in_bytes=False), float(micro_batch * seq_len)
    memory = {
        "weights": sum(parameters) * encoded.wide.wide_bits / 8,
        "gradients": sum(parameters) * _GRADIENT_BYTES,
        "optimizer": sum(size / ways for size, ways in zip(parameters, copies, strict=True)) * _OPTIMIZER_BYTES,
        "activations": _activation_bytes(shard, tokens, min(pp, microbatches), recompute),
    }
    if sum(memory.values()) > usable_bytes(chip):
        needs = ", ".join(f"{size / 2**30:.1f} for {name}" for name, size in memory.items())
        raise BittrueError(
            f"The step does not fit: with {layout}, a GPU needs {sum(memory.values()) / 2**30:.1f} GiB ({needs}), and "
            f"{chip} has {usable_bytes(chip) / 2**30:.1f} to use. Raise tp, pp, ep or dp, or recompute activations."
        )

    run = _microbatch(shard, algorithm, micro_batch, seq_len, expert_gpus, 1 + recompute)
    useful = _microbatch(shard, algorithm, micro_batch, seq_len, expert_gpus, 1).limits["compute"]
    names_of_parts = ("linear", "attention", "experts", "communication")
    parts = {name: float(getattr(run, name)) * shard.stage_share * microbatches for name in names_of_parts}
    parts["bubble"] = sum(parts.values()) * (pp - 1) / microbatches
    parts["gradients"] = sum(
        float(collectives.collective_seconds(chip, "all_reduce", size * _GRADIENT_BYTES, ways, algorithm, spacing))
        for size, ways, spacing in zip(parameters, copies, (tp, expert_gpus), strict=True)
        if size
    )
    parts["optimizer"] = (2 * memory["optimizer"] + memory["gradients"]) / (
        chip.memory_gbps * 1e9 * STREAMING_EFFICIENCY
    )
    seconds = sum(parts.values())
    return TrainingEstimate(
        seconds=seconds,
        bound=largest(parts),
        parts=parts,
        memory=memory,
        usable_bytes=usable_bytes(chip),
        tokens_per_second=batch * seq_len / seconds,
        peak_share=float(useful) * microbatches / pp / seconds,
        layout=layout,
        gpus=layout.gpus,
        **labels(chip, ("No training step was timed: this adds up inference kernels.", *run.doubts), encoded.remarks),
    )


def _microbatch(shard: Shard, algorithm: str, sequences: int, seq_len: int, expert_gpus: int, forwards: int) -> Pass:
    forward, encoded, tokens = Forward(shard, algorithm), shard.encoded, float(sequences * seq_len)
    head = (encoded.head, shard.vocabulary, encoded.model.hidden)
    for (operands, n, k), count in (*shard.linears.items(), (head, 1)):
        forward.gemm(count * forwards, operands, tokens, n, k, served=False)
        forward.gemm(count, operands, tokens, k, n, served=False)  # the input's gradient
        forward.gemm(count, operands, n, k, tokens, served=False)  # the weight's
    forward.elementwise((forwards + 2) * len(encoded.model.layers), tokens / shard.layout.tp)
    forward.attention(forwards + _ATTENTION_BACKWARD, encoded.wide_dtype, False, float(sequences), float(seq_len), 0)
    forward.experts(forwards + 2, tokens * expert_gpus / shard.layout.tp)
    forward.communicate(forwards + 1, tokens, "all_reduce", expert_gpus)
    return forward.total


def _activation_bytes(shard: Shard, tokens: float, in_flight: int, recompute: bool) -> float:
    """Each GEMM's input and output wait for the backward pass; sequence parallelism divides those that tp does not."""
    model, tp = shard.encoded.model, shard.layout.tp
    layers, states = len(model.layers), model.hidden / tp
    values = sum(count * (n + k) for (_, n, k), count in shard.linears.items()) - 4 * layers * (model.hidden - states)
    values += sum(count * e.top_k * (2 * e.hidden + 3 * e.width) / tp for (_, e), count in shard.experts.items())
    kept = (layers * states if recompute else values) * shard.stage_share * in_flight + recompute * values / layers
    return float(tokens * (kept * shard.encoded.wide.wide_bits / 8 + 4 * shard.vocabulary))
