"""Reading a strip of B: a vector's worth of its rows, 32 bytes of each at a time, turned so that a lane is a row."""

from collections.abc import Sequence

from bittrue.kernels.llvm.code import Code, Memory
from bittrue.kernels.llvm.target import Target
from bittrue.kernels.llvm.values import I32, Value, joined

WORDS = 8  # of each row, in a chunk
CHUNK = 4 * WORDS  # bytes


def width_of(target: Target) -> int:
    return max(target.lanes, WORDS)


def turned(chunks: Sequence[Value]) -> list[Value]:
    """From a chunk of each row to a vector for each word. The first two rounds keep within 128 bits, which is quick."""
    lines = [joined([chunk.view(I32) for chunk in chunks[i::WORDS]]) for i in range(WORDS)]
    lanes = lines[0].lanes
    for size in (1, 2, 4):
        for low in (i for i in range(WORDS) if not i & size):
            # Within each square of twice this size, the two blocks off the diagonal change places.
            first = [lane - size + lanes if lane & size else lane for lane in range(lanes)]
            second = [lane + lanes if lane & size else lane + size for lane in range(lanes)]
            x, y = lines[low], lines[low + size]
            lines[low], lines[low + size] = x.shuffle(first, y), x.shuffle(second, y)
    return lines


class ScaleCodes:
    """The block scales of a strip, read in order along k."""

    def __init__(self, code: Code, rows: list[Memory], blocks: Value) -> None:
        self.code, self.rows, self.blocks, self.lanes = code, rows, blocks, len(rows)
        self.words = code.array(I32, WORDS * self.lanes)

    def reach(self, block: Value) -> None:
        """Before any block of the same chunk is read."""
        with self.code.when((block % CHUNK).eq(0)):
            left = self.blocks - block
            for i, line in enumerate(turned([self.code.load_some(row + block, left, CHUNK) for row in self.rows])):
                self.words[i * self.lanes] = line

    def fetch_next(self, block: Value) -> None:
        """The share of the next strip's scales that goes with this block."""
        self.code.prefetch(self.rows[-1] + (self.blocks + block * self.lanes))

    def __getitem__(self, block: Value) -> Value:
        return self.words.load(block % CHUNK // 4 * self.lanes, self.lanes).lshr((block % 4 * 8).to(I32)) & 0xFF
