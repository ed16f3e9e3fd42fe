"""Does a training recipe hold up? Trains a small transformer on bytes of text, in each recipe, on a B200's arithmetic.

    python examples/train.py TEXT [--recipes fp32,te_nvfp4] [--seeds 3] [--out FOLDER]

Prints each recipe's validation loss, and writes the loss curves and each run's health as pages. A finished run is
kept in the folder, and is not repeated.
"""

import argparse
import contextlib
import hashlib
import json
import math
import statistics
import sys
import time
from pathlib import Path

import plotly.graph_objects as go
import torch
import torch.nn.functional as F
from plotly.subplots import make_subplots
from torch import nn

import bittrue as bt

WIDTH, LAYERS, HEADS, CONTEXT, BATCH = 128, 2, 2, 64, 16
RECIPES = "fp32,bf16,fp16,te_fp8_delayed,te_mxfp8,te_nvfp4,naive_fp4,2:4"
FILES = {"naive_fp4": Path(__file__).with_name("naive_fp4.toml")}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.before_attention(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.before_mlp(x))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        for embedding in (self.bytes, self.places):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The loss, in nats for each byte."""
        logits = self.head(self.norm(self.blocks(self.bytes(windows[:, :-1]) + self.places.weight)))
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def fit(model: Transformer, text: torch.Tensor, steps: int, rate: float, scaled: bool = False) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95), fused=True)
    scaler, windows, losses = torch.amp.GradScaler("cpu", enabled=scaled), text.unfold(0, CONTEXT + 1, 1), []
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * min(
            20 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2
        )
        loss = model(windows[torch.randint(len(windows), (BATCH,))])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def validate(model: Transformer, text: torch.Tensor) -> float:
    windows = text.unfold(0, CONTEXT + 1, max(CONTEXT, len(text) // 512))
    return sum(model(batch).item() * len(batch) for batch in windows.split(BATCH)) / len(windows)


def experiment(recipe: str, seed: int, text: torch.Tensor, options: argparse.Namespace) -> dict:
    """One seed gives every recipe the same first weights and the same batches. "2:4" prunes the float32 model."""
    torch.manual_seed(seed)
    model, (training, held_out), start = Transformer(), text.tensor_split([len(text) * 9 // 10]), time.monotonic()
    steps, rate, found = options.steps, 5e-3, {}
    if recipe in ("fp32", "2:4"):
        found = {"losses": fit(model, training, steps, rate), "validation": validate(model, held_out)}
    if recipe != "fp32":
        name = "bf16+2:4" if recipe == "2:4" else FILES.get(recipe, recipe)
        with bt.emulate(model, name, gpu=options.gpu, seed=seed, health=max(1, steps // 40)) as run:
            if recipe == "2:4":
                found["pruned"], steps, rate = validate(model, held_out), max(1, steps // 4), rate / 4
            found |= {
                "losses": fit(model, training, steps, rate, recipe == "fp16"),
                "validation": validate(model, held_out),
            }
        if seed == 0:
            bt.write_health(run, options.out / f"health-{stem(recipe)}.html", force=True)
    return found | {"seconds": time.monotonic() - start}


def stem(recipe: str) -> str:
    return Path(recipe).stem.replace(":", "-")


def save(path: Path, text: str) -> None:
    (partial := path.with_suffix(".partial")).write_text(text, encoding="utf-8")
    partial.replace(path)


def remembered(recipe: str, seed: int, data: bytes, options: argparse.Namespace) -> dict:
    rules = FILES.get(recipe, Path(recipe))
    key = hashlib.sha256(
        repr((data, recipe, rules.is_file() and rules.read_bytes(), options.gpu, options.steps)).encode()
    )
    path = options.out / f"{stem(recipe)}-{seed}-{key.hexdigest()[:8]}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_text())
    found = experiment(recipe, seed, torch.frombuffer(bytearray(data), dtype=torch.uint8).long(), options)
    save(path, json.dumps(found))
    return found


def plot(results: dict[str, list[dict]], path: Path) -> None:
    """Means over the seeds, and over 40 runs of steps."""

    def curve(runs: list[dict]) -> torch.Tensor:
        return torch.tensor([run["losses"] for run in runs]).mean(0)

    figure = make_subplots(1, 2, subplot_titles=("Training loss, nats for each byte", "Above float32's, %"))
    for (recipe, runs), colour in zip(results.items(), go.Figure().layout.template.layout.colorway * 9, strict=False):
        if recipe == "2:4":
            continue
        style = {"name": stem(recipe), "legendgroup": recipe, "line_color": colour, "mode": "lines"}
        losses = curve(runs)
        parts = torch.arange(len(losses)).chunk(40)
        steps = [part[-1].item() + 1 for part in parts]
        figure.add_scatter(x=steps, y=[losses[part].mean().item() for part in parts], row=1, col=1, **style)
        if "fp32" in results:
            above = 100 * (losses / curve(results["fp32"]) - 1)
            figure.add_scatter(
                x=steps, y=[above[part].mean().item() for part in parts], row=1, col=2, showlegend=False, **style
            )
    figure.update_xaxes(title="step").update_layout(template="plotly_white", height=440, margin={"t": 40, "l": 40})
    save(path, figure.to_html(config={"displayModeBar": False}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="its last tenth is held out")
    parser.add_argument("--recipes", default=RECIPES, help="names or .toml files; default: %(default)s")
    parser.add_argument("--gpu", default="b200")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--out", type=Path, default=Path("training-runs"))
    options = parser.parse_args()
    if not options.text.is_file() or len(data := options.text.read_bytes()) < 20 * CONTEXT:
        parser.error(f"{options.text} must be a file of at least {20 * CONTEXT} bytes.")
    if min(options.seeds, options.steps) < 1:
        parser.error("--seeds and --steps must be at least 1.")
    options.out.mkdir(parents=True, exist_ok=True)

    print(f"{'recipe':18}{'validation':>11}{'above fp32':>12}{'worst seed':>12}{'seconds':>9}", flush=True)
    results: dict[str, list[dict]] = {}
    for recipe in dict.fromkeys(["fp32", *options.recipes.split(",")]):
        runs = results[recipe] = [remembered(recipe, seed, data, options) for seed in range(options.seeds)]
        rows = (
            {"2:4 pruned": "pruned", "2:4 retrained": "validation"} if recipe == "2:4" else {stem(recipe): "validation"}
        )
        for name, key in rows.items():
            above = [run[key] / base["validation"] - 1 for run, base in zip(runs, results["fp32"], strict=True)]
            loss, seconds = (statistics.mean(run[each] for run in runs) for each in (key, "seconds"))
            print(f"{name:18}{loss:11.4f}{statistics.mean(above):+12.2%}{max(above):+12.2%}{seconds:9.0f}", flush=True)
    plot(results, options.out / "loss.html")
    print(f"The curves are in {options.out / 'loss.html'}.")


if __name__ == "__main__":
    try:
        main()
    except bt.BittrueError as error:
        sys.exit(str(error))
