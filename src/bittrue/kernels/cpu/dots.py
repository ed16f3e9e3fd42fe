"""Each CPU's instructions for dot products and tables of small integers."""

from bittrue.kernels.llvm.code import Code
from bittrue.kernels.llvm.values import I8, I16, I32, Value, joined, typed


def _registers(x: Value, count: int) -> list[Value]:
    return [x.shuffle(range(i * x.lanes // count, (i + 1) * x.lanes // count)) for i in range(count)]


def _has_vnni(code: Code) -> bool:
    return ("avx512vnni" if code.target.lanes == 16 else "avxvnni") in code.target.features


def byte_dot(code: Code, total: Value, pairs: list[tuple[Value, Value]]) -> Value:
    """`total` plus, in each 32-bit lane, the products of the unsigned and the signed bytes of each pair of words."""
    lanes, features = total.lanes, code.target.features
    if (count := lanes // code.target.lanes) > 1:
        split = [list(zip(_registers(u, count), _registers(s, count), strict=True)) for u, s in pairs]
        return joined([byte_dot(code, x, [each[i] for each in split]) for i, x in enumerate(_registers(total, count))])
    if _has_vnni(code):
        for u, s in pairs:
            total = total.intrinsic(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total.ir.type, [total, u, s])
        return total
    if "dotprod" in features:  # Arm's multiplies signed bytes, and the unsigned ones are small enough to pass as such.
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        for u, s in pairs:
            total = total.intrinsic(name, total.ir.type, [total, u.view(I8), s.view(I8)])
        return total
    halves = code.constant(0, I16, 2 * lanes)
    for u, s in pairs:
        if lanes > 4:
            name = "llvm.x86.avx512.pmaddubs.w.512" if lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
            halves += total.intrinsic(name, typed(I16, 2 * lanes), [u.view(I8), s.view(I8)])
        else:
            u, s = u.view(I16), s.view(I16)
            halves += (u & 0xFF) * (s << 8 >> 8) + u.lshr(8) * (s >> 8)
    summed = halves + (halves.view(I32) << 16).view(I16)
    return total + (summed.view(I32) >> 16)


def short_dot(code: Code, total: Value, x: Value, y: Value) -> Value:
    """`total` plus, in each 32-bit lane of a register, the two products of signed 16-bit integers. The sum wraps."""
    lanes = total.lanes
    if _has_vnni(code):
        return total.intrinsic(f"llvm.x86.avx512.vpdpwssd.{32 * lanes}", total.ir.type, [total, x, y])
    if code.target.x86:
        name = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}[lanes]
        return total + total.intrinsic(f"llvm.x86.{name}", total.ir.type, [x.view(I16), y.view(I16)])
    return total + (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16)


def looked_up(code: Code, table: Value, index: Value) -> Value:
    """Bytes from a table of 16. It needs AVX2 or Arm."""
    size = 4 * code.target.lanes
    name = {64: "x86.avx512.pshuf.b.512", 32: "x86.avx2.pshuf.b", 16: "aarch64.neon.tbl1.v16i8"}[size]
    repeated, parts = table.shuffle([i % 16 for i in range(size)]), _registers(index, index.lanes // size)
    return joined([part.intrinsic(f"llvm.{name}", part.ir.type, [repeated, part]) for part in parts])
