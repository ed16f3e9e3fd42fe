"""The failures that end a command with one message, and no traceback."""

import errno
import re

from bittrue.base.errors import BittrueError

# On the CPU torch raises a plain RuntimeError, whose words alone tell it apart.
_NO_MEMORY = re.compile(r"can(?:'t|not) allocate memory|not enough memory|out of memory|bad_alloc", re.IGNORECASE)


def reason_for(error: Exception) -> str | None:
    """The cause and the remedy. None stands for a fault in the code, which needs its traceback."""
    if isinstance(error, BittrueError):
        return str(error)
    if _is_out_of_memory(error):
        return "Out of memory; use a smaller model or input."
    if isinstance(error, OSError):
        cause = " ".join(str(error.strerror or error).split()).rstrip(".")
        if error.filename is None:
            return f"Reading or writing failed: {cause}. Check the files, the free space and where the output goes."
        return f"Cannot use {error.filename!s:.200}: {cause}. Check that path, or give another."
    return None


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):
        return type(error).__name__ == "OutOfMemoryError" or bool(_NO_MEMORY.search(str(error)))
    return isinstance(error, MemoryError)
