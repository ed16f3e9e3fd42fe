"""One matrix instruction on a real GPU, for capture_h100.py.

A kernel only fills registers from memory, repeats its instruction along K and stores the accumulator. Which element
goes into which register is worked out here in NumPy, after the PTX manual's chapter on matrix fragments.
"""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

PTX_TYPES = {"fp16": "f16", "fp32": "f32", "fp64": "f64", "int8": "s8", "uint8": "u8", "int32": "s32"}
BYTES = {"fp16": 2, "bf16": 2, "tf32": 4, "fp32": 4, "int32": 4, "fp64": 8}  # any other: 1

KERNEL = """.version 8.7
.target sm_90a
.address_size 64
.entry chain(.param .u64 a_, .param .u64 b_, .param .u64 e_, .param .u64 c_, .param .u32 steps_) {{
.reg .b{width} a<8>, b<8>, c<8>;
.reg .b64 a, b, c, e, descriptor;
.reg .b32 thread, tile, steps, at, meta, word, base;
.reg .pred p;
.shared .align 128 .b8 staged[512];
ld.param.u64 a, [a_]; ld.param.u64 b, [b_]; ld.param.u64 e, [e_]; ld.param.u64 c, [c_]; ld.param.u32 steps, [steps_];
mov.u32 thread, %tid.x; mov.u32 tile, %ctaid.x; mul.lo.u32 at, tile, steps;
{start}
next:
{step}
sub.u32 steps, steps, 1; setp.ne.u32 p, steps, 0; @p bra next;
{end}
ret;
}}
"""
# wgmma reads B from shared memory, in unswizzled blocks of 8 rows by 16 bytes that lie 128 bytes apart.
WGMMA = """mov.u32 base, staged; mad.lo.u32 word, thread, 4, base; st.shared.b32 [word], b0;
fence.proxy.async; bar.sync 0;
bfe.u32 base, base, 4, 14; cvt.u64.u32 descriptor, base; or.b64 descriptor, descriptor, 0x800080000;
wgmma.fence.sync.aligned;
{instruction}
wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; bar.sync 0;"""


@dataclass(frozen=True)
class Form:
    """An instruction. `k` counts B's elements, which are twice those that a sparse A stores."""

    family: str
    m: int
    n: int
    k: int
    inputs: tuple[str, str]
    accumulate: str
    sparse: bool = False
    satfinite: bool = False

    @property
    def instruction(self):
        shape = {"wgmma": f"k{self.k}", "fma": PTX_TYPES.get(self.accumulate)}.get(self.family, self.shape)
        return f"{self.family}{'.sp' * self.sparse}.{shape}{'.satfinite' * self.satfinite}"

    @property
    def shape(self):
        return f"m{self.m}n{self.n}k{self.k}"

    @property
    def threads(self):
        return {"wgmma": 128, "fma": 1}.get(self.family, 32)

    @property
    def word(self):
        """A register's bytes."""
        return 8 if self.accumulate == "fp64" else 4

    @property
    def in_quads(self):
        """Volta's shape, of which a warp computes four at once."""
        return self.shape == "m8n8k4" and self.inputs[0] == "fp16"

    def __str__(self):
        return " ".join((self.instruction, *self.inputs, self.accumulate))


def _instruction(form, a, b, c):
    x, y, total = (PTX_TYPES.get(name, name) for name in (*form.inputs, form.accumulate))
    clamp, meta = ".satfinite" * form.satfinite, ", meta, 0" * form.sparse
    if form.family == "fma":
        return f"fma.rn.{total} c0, a0, b0, c0;"
    if form.family == "wmma":
        types = f"{total}.{total}" if x == "f16" else f"{total}.{x}.{y}.{total}"
        return f"wmma.mma.sync.aligned.row.col.{form.shape}.{types}{clamp} {c}, {a}, {b}, {c};"
    if form.family == "mma":
        name = f"mma{'.sp::ordered_metadata' * form.sparse}.sync.aligned.{form.shape}.row.col{clamp}"
        return f"{name}.{total}.{x}.{y}.{total} {c}, {a}, {b}, {c}{meta};"
    name = f"wgmma.mma_async{'.sp' * form.sparse}.sync.aligned.{form.shape}{clamp}.{total}.{x}.{y}"
    options = "" if total == "s32" else ", 1, 1, 0" if x in ("f16", "bf16") else ", 1, 1"
    return WGMMA.format(instruction=f"{name} {c}, {a}, descriptor{meta}, 1{options};")


def source(form):
    size, width = BYTES.get(form.inputs[0], 1), 8 * form.word
    tile = {"a": form.m * form.k * size >> form.sparse, "b": form.n * form.k * size, "e": 4 * form.threads}
    tile["c"] = form.m * form.n * BYTES[form.accumulate]
    if form.family == "wgmma":
        tile["b"] = 512
    if form.in_quads:
        tile = {name: 4 * each for name, each in tile.items()}
    counts = {name: tile[name] // (form.word * form.threads) for name in "abc"}
    if form.family == "wmma" and form.inputs[0] == "fp16":
        counts |= {"a": 8, "b": 8}
    lists = {name: "{" + ", ".join(f"{name}{i}" for i in range(count)) + "}" for name, count in counts.items()}
    types = dict(zip("abc", (PTX_TYPES.get(name, name) for name in (*form.inputs, form.accumulate)), strict=True))

    def load(name):
        if form.family == "wmma":
            layout = "col" if name == "b" else "row"
            return f"wmma.load.{name}.sync.aligned.{layout}.{form.shape}.global.{types[name]} {lists[name]}, [{name}];"
        return " ".join(f"ld.global.b{width} {name}{i}, [{name}+{i * form.word}];" for i in range(counts[name]))

    start = [f"mad.wide.u32 {name}, {'tile' if name == 'c' else 'at'}, {tile[name]}, {name};" for name in tile]
    if form.family == "wmma":
        end = f"wmma.store.d.sync.aligned.row.{form.shape}.global.{types['c']} [c], {lists['c']};"
    else:
        start += [f"mad.wide.u32 {name}, thread, {tile[name] // form.threads}, {name};" for name in tile]
        end = " ".join(f"st.global.b{width} [c+{i * form.word}], c{i};" for i in range(counts["c"]))
    step = [load("a"), load("b"), "ld.global.b32 meta, [e];" * form.sparse, _instruction(form, *lists.values())]
    step += [f"add.u64 {name}, {name}, {tile[name]};" for name in "abe"]
    return KERNEL.format(width=width, start="\n".join([*start, load("c")]), step="\n".join(step), end=end)


def _fragments(rows, columns, run):
    """[thread, register]: a place in a row-major tile. Four threads share a row, and each takes `run` at a time."""
    halves = min(2, rows // 8)
    places = np.arange(rows * columns).reshape(-1, halves, 8, columns // (4 * run), 4, run)
    return places.transpose(0, 2, 4, 3, 1, 5)


def _places(form):
    """For a tile of A, of B transposed and of C: its elements in the order that the kernel reads them."""
    m, n, k, run = form.m, form.n, form.k, form.word // BYTES.get(form.inputs[0], 1)
    if form.family in ("wmma", "fma"):
        return np.arange(m * k), np.arange(n * k), np.arange(m * n)
    if form.in_quads:
        lane, i = np.ogrid[:32, :8]
        row = lane % 4 + lane // 16 * 4
        wide = 8 * ((lane & 1) + (i & 2) + lane // 16 * 4) + (i & 4) + (lane & 2) + (i & 1)
        return 4 * row + i[:, :4], 4 * row + i[:, :4], wide if form.accumulate == "fp32" else 8 * row + i
    b = _fragments(n, k, run)
    if form.family == "wgmma":
        b = np.resize(np.arange(n * k).reshape(n, -1, 4 * run).swapaxes(0, 1), 128 * run)
    return _fragments(m, k >> form.sparse, run), b, _fragments(m, n, 2)


def _metadata_places(form, words):
    """Likewise for a tile's words of metadata, `words` to a row. Threads that are not read get a repeat."""
    quads = np.arange(form.m * words).reshape(-1, 2, 8, words).transpose(0, 2, 3, 1).reshape(-1, 2 * words)
    return np.tile(quads, (4 if BYTES.get(form.inputs[0], 1) == 1 else 8) // (2 * words))


def _tiled(x, rows, columns):
    """[case, tile's row, tile's column, element]"""
    tiles = x.reshape(len(x), x.shape[1] // rows, rows, -1, columns).swapaxes(2, 3)
    return tiles.reshape(*tiles.shape[:3], -1)


def assemble(form, folder):
    ptx, cubin = Path(folder) / "chain.ptx", Path(folder) / "chain.cubin"
    ptx.write_text(source(form))
    subprocess.run(["ptxas", "-arch=sm_90a", ptx, "-o", cubin], check=True)
    return cubin


def launch(form, tiles, steps, *arrays):
    import cupy

    with tempfile.TemporaryDirectory() as folder:
        kernel = cupy.RawModule(path=str(assemble(form, folder))).get_function("chain")
    held = [cupy.asarray(np.ascontiguousarray(x)) for x in arrays]
    kernel((tiles,), (form.threads,), (*held, np.uint32(steps)))
    return held[-1].get()


def run(form, a, b, c, metadata=None):
    """The codes of a @ b.T + c, from the codes a [case, M, K], b [case, N, K] and c [case, M, N], in whole tiles."""
    of_a, of_b, of_c = (places.ravel() for places in _places(form))
    total, steps = _tiled(c, form.m, form.n), b.shape[2] // form.k
    grid = total.shape[:3]

    def for_each_tile(x, axis):
        return np.broadcast_to(np.expand_dims(x, axis), (*grid, *x.shape[2:]))

    left = for_each_tile(_tiled(a, form.m, form.k >> form.sparse)[..., of_a], 2)
    right = for_each_tile(_tiled(b, form.n, form.k)[..., of_b], 1)
    meta = np.zeros(1, np.int32)
    if form.sparse:
        words = metadata.shape[2] // steps
        meta = for_each_tile(_tiled(metadata, form.m, words)[..., _metadata_places(form, words).ravel()], 2)
    d = np.empty_like(total)
    d[..., of_c] = launch(form, int(np.prod(grid)), steps, left, right, meta, total[..., of_c])
    return d.reshape(*grid, form.m, form.n).swapaxes(2, 3).reshape(c.shape)
