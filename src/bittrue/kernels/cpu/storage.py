"""Sixteen codes at a time, to and from memory.

A code takes 8, 16, 32 or 64 bits. Narrower ones are packed: each row is a stream of bits, the first code lowest.
"""

from bittrue.formats.elements import Format
from bittrue.kernels.cpu import numbers
from bittrue.kernels.llvm.code import Code, Memory
from bittrue.kernels.llvm.values import I8, I32, I64, Value, integer

RUN = 16


def storage_bits(fmt: Format, packed: bool = False) -> int:
    return fmt.bits if packed and fmt.bits < 8 else max(8, 1 << (fmt.bits - 1).bit_length())


def load_floats(code: Code, x: Memory, start: Value, count: Value, fmt: Format) -> Value:
    """As float32, from an array of 16 or 32 bits."""
    return numbers.decode(load_codes(code, x, start, count, fmt.bits), fmt)


def load_codes(code: Code, row: Memory, start: Value, count: Value, bits: int) -> Value:
    """The codes from `start`, a multiple of RUN; zeros after the first `count`."""
    if bits >= 8:
        stored = code.load_some(row.view(integer(bits)) + start, count, RUN)
        return stored if bits == 64 else stored.to(I32, unsigned=True)
    stream = code.load_some(row + start // 8 * bits, (count * bits + 7) >> 3, 2 * bits)
    if bits == 4:
        pairs = stream.to(integer(16), unsigned=True)
        return ((pairs | pairs << 4) & 0x0F0F).view(I8).to(I32)
    starts = [lane * bits for lane in range(RUN)]
    windows = stream.shuffle([min(at // 8 + byte, 2 * bits - 1) for at in starts for byte in range(4)]).view(I32)
    return windows.lshr(code.vector([at % 8 for at in starts], I32)) & (1 << bits) - 1


def store_codes(code: Code, row: Memory, start: Value, count: Value, bits: int, codes: Value) -> None:
    """Store the first `count` codes. Where they end inside a byte, the rest of the codes must be zero."""
    if bits >= 8:
        code.store_some(row.view(integer(bits)) + start, count, codes.to(integer(bits)))
        return
    if bits == 4:
        pairs = codes.view(I64)
        stream = (pairs | pairs.lshr(28)).to(I8)
    else:  # close the gaps between neighbours, in words of 16, then 32, then 64 bits
        words = codes.to(I8)
        for joined in (1, 2, 4):
            words = words.view(integer(16 * joined))
            words = words & (1 << joined * bits) - 1 | words.lshr(8 * joined) << joined * bits
        stream = words.view(I8).shuffle([8 * half + byte for half in range(2) for byte in range(bits)])
    code.store_some(row + start // 8 * bits, (count * bits + 7) >> 3, stream)
