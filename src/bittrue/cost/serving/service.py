"""One layout's latency, throughput and energy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bittrue.base import names
from bittrue.cost.estimate import Estimate, Number, beyond_timings, check_sizes, fit_for, labels, largest
from bittrue.cost.operators import collectives
from bittrue.cost.operators.power import board_remarks, board_watts
from bittrue.cost.serving.encoded import Encoded
from bittrue.cost.serving.forward import Pass
from bittrue.cost.serving.layout import Layout, usable_bytes
from bittrue.cost.serving.schedule import PREFILL_TOKENS, Load, Server, Timing, cache_dtype

_FAR_FROM_PEAK = 0.2  # kernels that reach less of either peak than this are too small to fill the GPU


@dataclass(frozen=True, kw_only=True)
class ServingEstimate(Estimate):
    """`seconds` is one request's time from arrival to its last token; `bound` is what limits its output tokens."""

    plan: str  # its digest
    ttft_seconds: float
    tpot_seconds: float
    tokens_per_second: float  # output tokens, over all GPUs
    tokens_per_second_per_gpu: float
    tokens_per_second_per_user: float
    prefill_tokens_per_second: float  # of one copy, while it prefills
    joules_per_token: float  # at the boards, for each output token, prefill included
    parts: dict[str, float]  # seconds, which add up to tpot_seconds
    layout: Layout
    replicas: int  # copies of that layout
    prefill_layout: Layout | None  # None: the same GPUs prefill and decode
    prefill_replicas: int
    gpus: int
    concurrency: int  # over all replicas
    running: int  # of those; the rest wait
    kv_dtype: str
    weight_bytes: float  # on the fullest GPU, as are the next two
    cache_bytes: float
    usable_bytes: float


@dataclass(frozen=True)
class Trial:
    """A server, timed at several numbers of running requests."""

    server: Server
    load: Load
    timing: Timing


@dataclass(frozen=True)
class Pool:
    """GPUs that only prefill."""

    trial: Trial
    replicas: int

    @property
    def requests_per_second(self) -> float:
        return self.replicas / float(self.trial.timing.prefill)


class Service:
    """A plan, a GPU and a length of request, to be tried in any layout."""

    def __init__(
        self,
        encoded: Encoded,
        input_len: int,
        output_len: int,
        kv_dtype: str | None,
        all_reduce: str,
        asked: Mapping[str, Any],
    ) -> None:
        check_sizes(input_len=input_len, output_len=output_len)
        self.encoded, self.chip, self.input_len, self.output_len = encoded, encoded.chip, input_len, output_len
        self.kv_dtype, cache_remarks = cache_dtype(encoded, kv_dtype)
        self.algorithm = names.choose("all-reduce algorithm", all_reduce, collectives.ALGORITHMS)
        collectives.check_algorithm(self.chip, self.algorithm)
        self.fit = fit_for("serving", self.chip, ("engine",))
        lengths, most = {"input_len": input_len, "output_len": output_len}, encoded.model.positions
        self.doubts = [*self.fit.notes, *encoded.doubts, *beyond_timings("serving", **lengths)]
        self.remarks = [*encoded.remarks, *cache_remarks, *board_remarks(self.chip, encoded.operands[0])]
        if 0 < most < input_len + output_len:
            self.remarks.append(f"A request is longer than the {most:,} tokens that the configuration allows.")
        self.asked = {**asked, "input_len": int(input_len), "output_len": int(output_len)}
        self.asked |= {"all_reduce": all_reduce} | ({} if kv_dtype is None else {"kv_dtype": kv_dtype})

    def server(self, layout: Layout) -> Server:
        return Server(
            self.encoded, layout, self.kv_dtype, self.algorithm, float(self.input_len), float(self.output_len)
        )

    def trial(self, server: Server, running: Number) -> Trial:
        load = server.load(running)
        return Trial(server, load, server.timing(self.fit.constants, load))

    def prefiller(self, server: Server) -> Trial:
        full = max(1, PREFILL_TOKENS // self.input_len) * server.layout.attention_dp * server.layout.pp
        return self.trial(server, min(full, server.capacity))

    def estimate(self, trial: Trial, concurrency: int, replicas: int, pool: Pool | None, gpus: int) -> ServingEstimate:
        """`trial` holds one number of running requests; that and `concurrency` are for each replica."""
        server, load, timing = trial.server, trial.load, trial.timing
        running, prefiller = float(load.running), pool.trial if pool else trial
        parts = {name: float(part) for name, part in timing.decode_parts.items()}
        doubts = [*self.doubts, *load.decode.doubts, *prefiller.load.prefill.doubts]
        doubts += beyond_timings("serving", concurrency=running)
        if pool is None:
            ttft, tpot, rate = map(float, server.shared_latency(timing, running, concurrency))
            parts["prefill"] = float(timing.stall)
        else:
            tpot = float(timing.decode)
            rate = min(running / tpot, pool.requests_per_second * self.output_len / replicas)
            cache = server.cache_bytes(self.input_len)
            moving = collectives.send_seconds(self.chip, cache / server.layout.pp, gpus <= self.chip.node_gpus)
            waiting = (concurrency / rate - tpot) * self.output_len
            ttft = max(waiting, float(prefiller.timing.first + moving) + tpot)
            doubts.append("No server with separate prefill GPUs was timed.")
        if server.layout.pp > 1:
            doubts.append("No pipelined server's latency was timed.")
        bound = largest(parts)
        if bound in ("linear", "attention", "experts"):
            kernels = load.decode.linear + load.decode.attention + load.decode.experts
            limit = largest(load.decode.limits | {"latency": _FAR_FROM_PEAK * kernels})
            bound = f"{bound} ({limit})"
        remarks = [*self.remarks]
        if running < concurrency:
            starved = running < server.capacity
            short, bound = ("The prefill GPUs can feed", "prefill GPUs") if starved else ("The cache holds", bound)
            remarks.append(f"{short} only {running:.0f} of the {concurrency} requests at a time; the rest wait.")
        idle = float(board_watts(self.chip, self.encoded.wide, 0, 0))

        def extra_joules(run: Pass, layout: Layout) -> float:
            """What the kernels draw beyond a board that waits."""
            return float(run.joules - idle * (run.linear + run.attention + run.experts)) * layout.stage_gpus

        joules = extra_joules(load.decode, server.layout) / np.ceil(running / server.layout.pp)
        joules += (
            extra_joules(prefiller.load.prefill, prefiller.server.layout) / prefiller.load.prompts / self.output_len
        )
        return ServingEstimate(
            seconds=ttft + (self.output_len - 1) * tpot,
            bound=bound,
            asked=self.asked,
            plan=self.encoded.priced.plan.digest,
            ttft_seconds=ttft,
            tpot_seconds=tpot,
            tokens_per_second=rate * replicas,
            tokens_per_second_per_gpu=rate * replicas / gpus,
            tokens_per_second_per_user=1 / tpot,
            prefill_tokens_per_second=self.input_len / float(prefiller.timing.prefill),
            joules_per_token=float(joules + idle * gpus / (rate * replicas)),
            parts=parts,
            layout=server.layout,
            replicas=replicas,
            prefill_layout=pool.trial.server.layout if pool else None,
            prefill_replicas=pool.replicas if pool else 0,
            gpus=gpus,
            concurrency=concurrency * replicas,
            running=int(running) * replicas,
            kv_dtype=self.kv_dtype,
            weight_bytes=server.weight_bytes,
            cache_bytes=float(server.request_bytes * np.ceil(running / server.layout.attention_dp)),
            usable_bytes=usable_bytes(self.chip),
            **labels(self.chip, doubts, remarks),
        )

    def serve(
        self, layout: Layout, concurrency: int, pool: Pool | None = None, prefill_gpus: int = 0
    ) -> ServingEstimate:
        check_sizes(concurrency=concurrency)
        server = self.server(layout)
        server.check_fits()
        running = min(concurrency, int(server.capacity))
        if pool:
            # Requests start no faster than the pool finishes their prompts.
            tried = np.unique(np.geomspace(1, running, 256).round())
            fed = tried <= pool.requests_per_second * self.output_len * self.trial(server, tried).timing.decode
            running = int(tried[fed].max(initial=1))
        return self.estimate(self.trial(server, float(running)), concurrency, 1, pool, layout.gpus + prefill_gpus)
