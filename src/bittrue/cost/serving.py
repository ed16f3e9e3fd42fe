"""Serving a model: one layout's latency and throughput, or the frontier over all layouts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from bittrue import names
from bittrue.cost import network
from bittrue.cost.architecture import Source, read_model
from bittrue.cost.board import board_watts
from bittrue.cost.estimate import Estimate, Number, check_sizes, fit_for, labels, largest
from bittrue.cost.forward import Pass
from bittrue.cost.layout import Encoded, Layout, tensor_sizes, usable_bytes
from bittrue.cost.schedule import PREFILL_TOKENS, Load, Server, Timing, cache_dtype
from bittrue.errors import BittrueError, check_count
from bittrue.hardware.chip_lookup import get_chip
from bittrue.recipes.files import get_recipe
from bittrue.recipes.recipe import Recipe

MOST_SEARCHED_GPUS = 1024
_MOST_REQUESTS = 2048  # on one rank, in a search
_LOADS = 24  # numbers of requests tried for each layout
_PIPELINES = (1, 2, 4, 8)


@dataclass(frozen=True, kw_only=True)
class ServingEstimate(Estimate):
    """`seconds` is one request's time from arrival to its last token; `bound` is that of an output token."""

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
    """A model, a recipe, a GPU and a length of request, to be tried in any layout."""

    def __init__(
        self, encoded: Encoded, input_len: int, output_len: int, kv_dtype: str | None, all_reduce: str
    ) -> None:
        check_sizes(input_len=input_len, output_len=output_len)
        self.encoded, self.chip, self.input_len, self.output_len = encoded, encoded.chip, input_len, output_len
        self.kv_dtype = cache_dtype(encoded, kv_dtype)
        self.algorithm = names.choose("all-reduce algorithm", all_reduce, network.ALGORITHMS)
        network.check_algorithm(self.chip, self.algorithm)
        self.fit = fit_for("serving", self.chip, ("engine",))

    def server(self, layout: Layout) -> Server:
        return Server(
            self.encoded, layout, self.kv_dtype, self.algorithm, float(self.input_len), float(self.output_len)
        )

    def trial(self, server: Server, running: Number) -> Trial:
        load = server.load(running)
        return Trial(server, load, server.timing(self.fit.constants, load))

    def servers(self, gpus: int) -> Iterator[Server]:
        """Each sensible layout of up to `gpus` that the model fits in."""
        model, node = self.encoded.model, self.chip.node_gpus
        sizes = [size for size in range(1, gpus + 1) if size.bit_count() == 1 or (gpus % size == 0 and size <= 256)]
        for tp in (tp for tp in tensor_sizes(model.heads) if tp <= min(gpus, max(node, 8))):
            # Copies of a dense model share nothing, so they count as replicas.
            for stage in [size for size in sizes if size % tp == 0] if model.experts else [tp]:
                ways = {1, stage} if stage <= max(tp, 8) else {stage}
                for ep in (ep for ep in sorted(ways) if ep <= (model.experts.count if model.experts else 1)):
                    for pp in (pp for pp in _PIPELINES if pp * stage <= gpus and pp <= len(model.layers)):
                        if (server := self.server(Layout(tp, pp, ep, stage // tp))).capacity:
                            yield server

    def prefiller(self, server: Server) -> Trial:
        full = max(1, PREFILL_TOKENS // self.input_len) * server.layout.attention_dp * server.layout.pp
        return self.trial(server, min(full, server.capacity))

    def estimate(self, trial: Trial, concurrency: int, replicas: int, pool: Pool | None, gpus: int) -> ServingEstimate:
        """`trial` holds one number of running requests; that and `concurrency` are for each replica."""
        server, load, timing = trial.server, trial.load, trial.timing
        running, prefiller = float(load.running), pool.trial if pool else trial
        parts = {name: float(part) for name, part in timing.decode_parts.items()}
        doubts = [*self.fit.notes, *load.decode.doubts, *prefiller.load.prefill.doubts]
        if pool is None:
            ttft, tpot, rate = map(float, server.shared_latency(timing, running, concurrency))
            parts["prefill"] = float(timing.stall)
        else:
            tpot = float(timing.decode)
            rate = min(running / tpot, pool.requests_per_second * self.output_len / replicas)
            cache = server.cache_bytes(self.input_len)
            moving = network.send_seconds(self.chip, cache / server.layout.pp, gpus <= self.chip.node_gpus)
            waiting = (concurrency / rate - tpot) * self.output_len
            ttft = max(waiting, float(prefiller.timing.first + moving) + tpot)
            doubts.append("No server with separate prefill GPUs was timed.")
        bound = largest(parts)
        if bound in ("linear", "attention", "experts"):
            bound = f"{bound} ({largest(load.decode.limits)})"
        remarks = list(self.encoded.remarks)
        if running < concurrency:
            short = "The cache holds" if running >= server.capacity else "The prefill GPUs can feed"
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

    def serve(self, layout: Layout, concurrency: int, prefill_gpus: int = 0) -> ServingEstimate:
        check_sizes(concurrency=concurrency)
        check_count("prefill_gpus", prefill_gpus, 0, MOST_SEARCHED_GPUS)
        server = self.server(layout)
        server.check_fits()
        running, pool = min(concurrency, int(server.capacity)), None
        if prefill_gpus:
            if (pool := Search(self, prefill_gpus).pools[prefill_gpus]) is None:
                raise BittrueError(f"The model does not fit on prefill_gpus={prefill_gpus}; give more of them.")
            # Requests start no faster than the pool finishes their prompts.
            tried = np.unique(np.geomspace(1, running, 256).round())
            fed = tried <= pool.requests_per_second * self.output_len * self.trial(server, tried).timing.decode
            running = int(tried[fed].max(initial=1))
        return self.estimate(self.trial(server, float(running)), concurrency, 1, pool, layout.gpus + prefill_gpus)


class Search:
    def __init__(self, service: Service, gpus: int) -> None:
        self.service, self.gpus, self.servers = service, gpus, list(service.servers(gpus))

    @cached_property
    def pools(self) -> list[Pool | None]:
        """The fastest use for prefill of each number of GPUs."""
        trials = [self.service.prefiller(server) for server in self.servers]
        sizes = np.array([server.layout.gpus for server in self.servers], int)
        rates = np.arange(self.gpus + 1)[:, None] // sizes / [trial.timing.prefill for trial in trials]
        best = [int(row.argmax()) if row.any() else None for row in rates]
        return [None if at is None else Pool(trials[at], gpus // int(sizes[at])) for gpus, at in enumerate(best)]

    def points(self, server: Server, prefill: str) -> Iterator[tuple[float, float, Server, int, int, Pool | None]]:
        """Tokens a second for a user and in all, then how: the server, its requests, its replicas and their pool."""
        layout, service = server.layout, self.service
        ranks = layout.attention_dp * layout.pp
        most = min(server.capacity, _MOST_REQUESTS * ranks)
        running = np.unique(np.minimum(most, [1, *(ranks * np.geomspace(1, max(1, most / ranks), _LOADS).round())]))
        timing, copies = service.trial(server, running).timing, self.gpus // layout.gpus
        if prefill != "separate":
            _, tpot, rate = server.shared_latency(timing, running, running)
            for at, requests in enumerate(running):
                yield 1 / tpot[at], rate[at] * copies, server, int(requests), copies, None
        if prefill != "shared":
            pools = [self.pools[self.gpus - replicas * layout.gpus] for replicas in range(1, copies + 1)]
            feed = np.array([pool.requests_per_second * service.output_len if pool else 0 for pool in pools])
            for requests, tpot in zip(running, timing.decode, strict=True):
                if replicas := int((np.arange(1, copies + 1) * requests / tpot <= feed).sum()):
                    yield 1 / tpot, replicas * requests / tpot, server, int(requests), replicas, pools[replicas - 1]

    def frontier(self, prefill: str) -> list[ServingEstimate]:
        service, found, best = self.service, [], 0.0
        points = [point for server in self.servers for point in self.points(server, prefill)]
        for _, rate, server, requests, replicas, pool in sorted(points, key=lambda point: (-point[0], -point[1])):
            if rate > best:
                best = rate
                found.append(
                    service.estimate(service.trial(server, float(requests)), requests, replicas, pool, self.gpus)
                )
        if not found:
            weights = sum(service.server(Layout()).shard.weights(in_bytes=True)) / 2**30
            raise BittrueError(
                f"The model does not fit on {self.gpus} x {service.chip}{' twice over' * (prefill == 'separate')}: "
                f"its weights take {weights:.1f} GiB, each GPU has {usable_bytes(service.chip) / 2**30:.1f} GiB to use, "
                "and requests need room too. Give more GPUs, or choose a narrower recipe."
            )
        return found


def serve(
    model: Source,
    *,
    gpu: Path | str,
    recipe: Recipe | Path | str,
    input_len: int,
    output_len: int,
    concurrency: int,
    tp: int = 1,
    pp: int = 1,
    ep: int = 1,
    attention_dp: int = 1,
    prefill_gpus: int = 0,
    kv_dtype: str | None = None,
    all_reduce: str = "auto",
) -> ServingEstimate:
    """A server on tp x attention_dp x pp GPUs, with `concurrency` requests in flight.

    With `prefill_gpus`, that many more GPUs take the prompts, in the layout that suits them best.
    """
    service = Service(encode(model, gpu, recipe), input_len, output_len, kv_dtype, all_reduce)
    return service.serve(Layout(tp, pp, ep, attention_dp), concurrency, prefill_gpus)


def frontier(
    model: Source,
    *,
    gpu: Path | str,
    recipe: Recipe | Path | str,
    input_len: int,
    output_len: int,
    gpus: int | None = None,
    prefill: str = "any",
    kv_dtype: str | None = None,
    all_reduce: str = "auto",
) -> list[ServingEstimate]:
    """The ways to use `gpus` (default: a node) that no other beats both for a user and for a GPU, fastest user first.

    `prefill` is "shared", "separate" or "any".
    """
    prefill = names.choose("kind of prefill", prefill, ("any", "shared", "separate"))
    service = Service(encode(model, gpu, recipe), input_len, output_len, kv_dtype, all_reduce)
    gpus = service.chip.node_gpus if gpus is None else gpus
    check_count("gpus", gpus, 1, MOST_SEARCHED_GPUS)
    return Search(service, int(gpus)).frontier(prefill)


def encode(model: Source, gpu: Path | str, recipe: Recipe | Path | str) -> Encoded:
    chip, chosen = get_chip(gpu), get_recipe(recipe)
    return Encoded(read_model(model), chip, chosen)
