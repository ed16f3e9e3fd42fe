"""Several launches that are set up once, and then run in one call as often as needed."""

import ctypes
from collections.abc import Iterable

import numpy as np

from bittrue.kernels.llvm import target, threads
from bittrue.kernels.llvm.code import Code, Memory
from bittrue.kernels.llvm.jit import Launch, kernel
from bittrue.kernels.llvm.values import I64


class Program:
    """It holds the thread count and the process that it was made in, as `setting` gives them."""

    def __init__(self, launches: Iterable[Launch]) -> None:
        self._launches, count, parallel = list(launches), threads.count(), threads.openmp()
        self._whole = None
        if parallel or count == 1:
            table = np.array([(each.kernel.address, each.address) for each in self._launches], np.int64)
            entry = ctypes.cast(parallel, ctypes.c_void_p).value
            self._whole = kernel(_in_turn).launch(1, table=table, length=table.size, parallel=entry, threads=count)

    def run(self) -> None:
        if whole := self._whole:
            whole.kernel.function(whole.address)
        else:
            for each in self._launches:
                each.run()


def setting() -> object:
    """A program is out of date once this has changed."""
    return threads.count(), bool(threads.openmp()), target.current()


def _in_turn(code: Code) -> None:
    table, count = code.memory("table", I64), code.integer("threads")
    with code.loop(0, code.integer("length"), 2) as i:
        entry, words = table[i], Memory(table[i + 1].as_pointer(), I64)
        words[0] = words[2] = code.constant(0)
        with code.either((words[1] > 1) & (count > 1)) as (shared, alone):
            with shared:
                code.call_on_threads(code.integer("parallel"), entry, words, count)
            with alone:
                code.call(entry, words)
