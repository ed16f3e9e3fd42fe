"""The measured servers, grouped by model and layout. Only the time per output token and to the first are fitted."""

import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from cost_kernels import Group, Row, grouped, read

from bittrue.cost.serving.encoded import Encoded
from bittrue.cost.serving.layout import Layout
from bittrue.cost.serving.schedule import Server, cache_dtype
from bittrue.cost.sources import priced

_FULL_LOAD = 2048  # requests on a rank, where the cache has room for them


def _setting(row: Row) -> tuple:
    model = row["model"].replace("Llama-3.3", "Llama-3.1")
    recipe = (
        "mxfp4a16"
        if model.startswith("gpt-oss")
        else {"unstated": "bf16", "fp8": "fp8", "fp4": "nvfp4"}[row["precision"]]
    )
    return model, row["gpu"], recipe, Layout(*(int(row.get(size, 1)) for size in ("tp", "pp", "ep", "attention_dp")))


def serving_groups(folder: Path) -> Iterator[Group]:
    tables = {
        "serving_latency": ("input_len output_len concurrency", "tpot_seconds ttft_seconds"),
        "serving_throughput": ("input_len output_len", "output_tokens_per_second"),
    }
    for table, (shape, results) in tables.items():
        for (model, gpu, recipe, layout), x, _ in grouped(read(folder / f"{table}.csv"), _setting, shape, results):
            encoded = Encoded(priced(folder.parent / "model-configs" / model, gpu, recipe))
            server = Server(encoded, layout, cache_dtype(encoded, None)[0], "auto", x["input_len"], x["output_len"])
            running = np.minimum(x.get("concurrency", _FULL_LOAD * layout.attention_dp), server.capacity)
            load, asked, x["row"] = server.load(running), x.get("concurrency", running), np.arange(len(running))
            # A setting is held out for every engine and precision that ran it. No throughput is fitted.
            settings = (
                f"{model} {layout} {sizes}" for sizes in np.array([x[size] for size in shape.split()]).T.tolist()
            )
            split = np.array(["concurrency" not in x or zlib.crc32(text.encode()) % 5 == 0 for text in settings])
            for result in results.split():
                at = ("ttft_seconds", "tpot_seconds", "output_tokens_per_second").index(result)

                def predict(c, some, server=server, load=load, at=at, asked=asked):
                    return server.shared_latency(server.timing(c, load), load.running, asked)[at][some["row"]]

                label, weight = (("first token", 0.15), ("output token", 1), ("throughput", 0))[at]
                weight *= encoded.chip.name != "b300"  # its nine rows are all of one model and engine
                yield Group(
                    "serving", encoded.chip, ("engine",), x, split, predict, result, f"serving, {label}", weight
                )
