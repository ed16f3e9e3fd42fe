"""From a function that writes code to machine code that can be called."""

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import Any, Union

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from bittrue.kernels.llvm import cache as disk
from bittrue.kernels.llvm import target as targets
from bittrue.kernels.llvm import threads
from bittrue.kernels.llvm.code import ENTRY, HEADER, Code
from bittrue.kernels.llvm.target import Target

Writer = Callable[..., None]  # takes a Code, then the records that it is specialised on
Argument = Union[int, float, NDArray[Any], "Launch", None]

_LOCK = threading.Lock()  # LLVM's context is not thread-safe
if hasattr(os, "register_at_fork"):  # A fork waits for a build to end, since its thread would not go on in the child.
    os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


class Kernel:
    def __init__(self, target: Target, entry: bytes) -> None:
        header, _, machine_code = entry.partition(b"\n")
        self.arguments = header.decode().split()
        empty = llvm.parse_assembly(f'target triple = "{target.triple}"')
        self._engine = llvm.create_mcjit_compiler(empty, _machine(target))  # owns the code's memory
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(ENTRY)
        self.function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)

    def __call__(self, tasks: int, **arguments: Argument) -> None:
        Launch(self, tasks, arguments).run()

    def launch(self, tasks: int, **arguments: Argument) -> "Launch":
        return Launch(self, tasks, arguments)


class Launch:
    """A kernel with its arguments. Arrays pass by address, and one that this variant does not read is ignored."""

    def __init__(self, kernel: Kernel, tasks: int, arguments: Mapping[str, Argument]) -> None:
        self.kernel, self.tasks, self._alive = kernel, tasks, arguments
        self.words = np.array([0, tasks, 0, *(_word(arguments[name]) for name in kernel.arguments)], np.int64)
        self.address = _address(self.words)

    def run(self) -> None:
        self.words[0] = self.words[2] = 0
        threads.run(self.kernel.function, self.address, self.tasks)

    def place(self, name: str) -> int:
        """Of an argument among the words."""
        return HEADER + self.kernel.arguments.index(name)


def _word(value: Argument) -> int:
    if isinstance(value, np.ndarray):
        return _address(value)
    if isinstance(value, Launch):
        return value.address
    return int(struct.unpack("q", struct.pack("d", value))[0]) if isinstance(value, float) else value or 0


def _address(array: NDArray[Any]) -> int:
    """The first field of NumPy's C struct. Asking through `array.ctypes` takes longer than a small kernel runs."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def kernel(writer: Writer, *records: Hashable) -> Kernel:
    """The kernel that `writer(code, *records)` writes, for the current target."""
    return _kernel(writer, records, targets.current())


@cache
def _kernel(writer: Writer, records: tuple[Hashable, ...], target: Target) -> Kernel:
    key = repr((writer.__module__, writer.__qualname__, records, target))
    with _LOCK:
        if (entry := disk.read(key)) is None:
            entry = build(writer, records, target)
            disk.write(key, entry)
        return Kernel(target, entry)


def build(writer: Writer, records: tuple[Hashable, ...], target: Target) -> bytes:
    """The names of the kernel's arguments on one line, then its object file."""
    code = Code(target)
    writer(code, *records)
    machine = _machine(target)
    code.module.data_layout = str(machine.target_data)
    module = llvm.parse_assembly(code.finish())
    module.verify()
    # The code is vectorised and unrolled already. LLVM's full pipeline would reassociate the integer sums, and spill.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return " ".join(code.arguments).encode() + b"\n" + bytes(machine.emit_object(module))


def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{name}" for name in target.features)
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=features, opt=3, reloc="static" if target.x86 else "default", jit=True
    )
