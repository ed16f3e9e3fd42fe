"""One forward pass through a divided model, as the sum of its kernels."""

from dataclasses import dataclass, field

import numpy as np

from bittrue.cost.estimate import Fit, Number, fit_for
from bittrue.cost.operators import collectives
from bittrue.cost.operators.attention import attention_kernel, attention_times
from bittrue.cost.operators.experts import expert_times
from bittrue.cost.operators.gemm import gemm_bytes, gemm_times
from bittrue.cost.operators.operands import Operands
from bittrue.cost.operators.power import board_watts
from bittrue.cost.serving.layout import Shard

_ELEMENTWISE_PASSES = 8  # over a layer's hidden states: two norms and two residual sums, each read and written


@dataclass
class Pass:
    """Seconds on one GPU of each stage, all stages together."""

    linear: Number = 0.0
    attention: Number = 0.0
    experts: Number = 0.0
    communication: Number = 0.0
    joules: Number = 0.0  # of the first three
    collectives: float = 0
    all_reduce: Number = 0.0  # the part of communication that is a server's own kernel, over NVLink
    limits: dict[str, Number] = field(default_factory=lambda: {"compute": 0.0, "memory": 0.0})  # at the peaks
    doubts: list[str] = field(default_factory=list)


class Forward:
    """Adds up a pass's kernels. `tokens` are always those of one data-parallel rank."""

    def __init__(self, shard: Shard, algorithm: str) -> None:
        self.shard, self.algorithm, self.chip, self.total = shard, algorithm, shard.encoded.chip, Pass()

    def add(self, part: str, count: float, operands: Operands, seconds: Number, flops: Number, moved: Number) -> None:
        total, compute, memory = self.total, flops / operands.peak, moved / (self.chip.memory_gbps * 1e9)
        setattr(total, part, getattr(total, part) + count * seconds)
        total.joules += count * seconds * board_watts(self.chip, operands, compute / seconds, memory / seconds)
        total.limits["compute"] += count * compute
        total.limits["memory"] += count * memory

    def fit(self, model: str, kernels: tuple[str, ...]) -> Fit:
        found = fit_for(model, self.chip, kernels)
        self.total.doubts += found.notes
        return found

    def gemm(self, count: float, operands: Operands, m: Number, n: Number, k: Number, served: bool) -> None:
        """A server quantises inside the kernel before, so a narrow GEMM starts as quickly as a wide one."""
        constants = self.fit("gemm", operands.kernels).constants
        self.total.doubts += operands.doubts
        if served:
            wide = fit_for("gemm", self.chip, self.shard.encoded.wide.kernels).constants
            launch = min(constants["launch_us"], wide["launch_us"])
            constants = {**constants, "launch_us": launch, "quantize_efficiency": wide["memory_efficiency"]}
        seconds = gemm_times(self.chip, operands, constants, m, n, k, cold=True).total
        self.add("linear", count, operands, seconds, 2 * m * n * k, gemm_bytes(operands, m, n, k))

    def elementwise(self, count: float, tokens: Number) -> None:
        encoded = self.shard.encoded
        values = _ELEMENTWISE_PASSES * tokens * encoded.model.hidden
        efficiency = fit_for("gemm", self.chip, encoded.wide.kernels).constants["memory_efficiency"]
        moved = values * encoded.wide.wide_bits / 8
        self.add("linear", count, encoded.wide, moved / (self.chip.memory_gbps * 1e9 * efficiency), 0, moved)

    def attention(self, scale: float, kv_dtype: str, decode: bool, batch: Number, q_len: Number, past: Number) -> None:
        wide, dtype = self.shard.encoded.wide, self.shard.encoded.wide_dtype
        for heads, count in self.shard.attention.items():
            kernel = attention_kernel(self.chip, heads, decode, dtype, kv_dtype)
            constants = self.fit("attention", kernel.names).constants
            times = attention_times(self.chip, kernel, constants, heads, batch, q_len, past)
            flops = times.flops * wide.peak / (self.chip.tflops[kernel.unit] * 1e12)
            self.add("attention", scale * count, wide, times.total, flops, times.bytes)

    def experts(self, shard: Shard, scale: float, tokens: Number) -> None:
        """Here `tokens` are all that reach one copy of the experts."""
        for (operands, experts), count in shard.experts.items():
            constants = self.fit("experts", operands.kernels).constants
            self.total.doubts += operands.doubts
            self.add("experts", scale * count, operands, *expert_times(self.chip, operands, constants, experts, tokens))

    def collective(self, count: float, op: str, nbytes: Number, gpus: int) -> None:
        if gpus > 1 and count:
            self.fit("collective", (op,))
            self.total.collectives += count
            self.total.doubts += collectives.scale_doubts(self.chip, gpus)
            seconds = count * collectives.collective_seconds(self.chip, op, nbytes, gpus, self.algorithm)
            self.total.communication += seconds
            if op == collectives.SERVER_ALL_REDUCE and self.chip.nvlink_gbps:
                self.total.all_reduce += seconds - count * collectives.between_nodes(self.chip, op, nbytes, gpus)

    def communicate(self, scale: float, tokens: Number, all_reduce: str, expert_gpus: int) -> None:
        encoded, layout = self.shard.encoded, self.shard.layout
        states = tokens * encoded.model.hidden * encoded.wide.wide_bits / 8
        # Where the experts span more GPUs than attention does, tokens must travel to them and back.
        travelling = sum(self.shard.experts.values()) * (expert_gpus != layout.tp)
        self.collective(scale * (2 * len(encoded.model.blocks) - travelling), all_reduce, states, layout.tp)
        if travelling and encoded.model.experts and layout.ep == expert_gpus:
            copies = min(encoded.model.experts.top_k, expert_gpus)
            self.collective(scale * 2 * travelling, "all_to_all", states * copies / layout.tp, expert_gpus)
        else:
            for op in ("all_gather", "reduce_scatter"):
                self.collective(scale * travelling, op, states * expert_gpus / layout.tp, expert_gpus)
        if layout.pp > 1:
            together = layout.gpus <= self.chip.node_gpus
            self.total.doubts += [] if together else collectives.scale_doubts(self.chip, layout.gpus)
            sent = collectives.send_seconds(self.chip, states / layout.tp, together)
            self.total.communication += scale * (layout.pp - 1) * sent


def served_pass(shard: Shard, kv_dtype: str, algorithm: str, requests: Number, q_len: Number, past: Number) -> Pass:
    """A server's pass over `requests` in all. It decodes if `q_len` is None, and otherwise prefills."""
    forward, layout, model = Forward(shard, algorithm), shard.layout, shard.encoded.model
    length = 1 if q_len is None else q_len
    batch = np.ceil(requests / layout.attention_dp)
    tokens = batch * length
    for (operands, n, k), count in shard.linears.items():
        forward.gemm(count, operands, tokens, n, k, served=True)
    forward.gemm(1, shard.encoded.head, batch, shard.vocabulary, model.embedding, served=True)
    forward.elementwise(len(model.blocks), tokens)
    forward.attention(1, kv_dtype, q_len is None, batch, length, past)
    forward.experts(shard, 1, requests * length)
    forward.communicate(1, tokens, collectives.SERVER_ALL_REDUCE, layout.stage_gpus)
    return forward.total
