"""The processes that torchrun starts for one command.

A thread in each exchanges messages with all the others over gloo, a few times a second, whatever the main thread is
doing. So results reach the first worker as they are finished, and a lost worker is noticed however long a step takes.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import psutil

from bittrue.base.errors import BittrueError

_PAUSE = 0.1  # seconds between two exchanges
_JOINING, _SILENCE = timedelta(seconds=300), timedelta(seconds=60)  # after which a worker counts as lost


class LostError(BittrueError):
    """The first worker may be the one that is gone, so each machine reports this for itself."""


class _StoppedError(Exception):
    """Another worker has refused."""


def launched_as() -> tuple[int, int]:
    """This process's rank, and the number of workers."""
    rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    if not (rank.isdecimal() and size.isdecimal() and "MASTER_ADDR" in os.environ):
        return 0, 1
    return int(rank), int(size)


class Team:
    """A team of one, unless it is made by `together`."""

    rank, size = 0, 1

    def __init__(self) -> None:
        self.on_post: Callable[[Any], None] = lambda _: None

    def post(self, message: Any) -> None:
        """Have every worker's `on_post` called with it, before the next `gather` ends."""
        self.on_post(message)

    def gather(self, value: Any) -> list[Any]:
        """Each worker's value, by rank."""
        return [value]

    def check(self) -> None:
        """Raise if the others have stopped."""


class _Workers(Team):
    def __init__(self, rank: int, size: int) -> None:
        import torch.distributed as dist
        from torch.distributed.rendezvous import rendezvous

        from bittrue.compat.torch import prefixed_store

        super().__init__()
        self.rank, self.size = rank, size
        try:
            store, *_ = next(rendezvous("env://", rank, size, timeout=_JOINING))
            # A restart finds the addresses of the last attempt still there.
            store = prefixed_store(f"bittrue/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_JOINING)
            self._group = dist.new_group(timeout=_SILENCE)
        except (RuntimeError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise LostError(
                f"Worker {rank} cannot join the {size} that WORLD_SIZE names: {reason}. Start them all with torchrun, "
                "or unset WORLD_SIZE to run alone."
            ) from None
        self._outbox: deque[tuple[str, Any]] = deque()
        self._gathered: list[deque[Any]] = [deque() for _ in range(size)]
        self._left: dict[int, str | None] = {}  # with each one's refusal
        self._failure: BaseException | None = None
        self._news, self._closing = threading.Condition(), threading.Event()
        self._thread = threading.Thread(target=self._exchange, name="bittrue-team", daemon=True)
        self._thread.start()

    def post(self, message: Any) -> None:
        self._outbox.append(("post", message))

    def gather(self, value: Any) -> list[Any]:
        self._outbox.append(("gather", value))
        with self._news:
            while not all(self._gathered):
                self.check()
                if any(not self._gathered[rank] for rank in self._left):
                    raise BittrueError("The workers were given different commands; start each with the same one.")
                self._news.wait()
            return [waiting.popleft() for waiting in self._gathered]

    def check(self) -> None:
        with self._news:
            if self._failure:
                raise self._failure
            if any(self._left.values()):
                raise _StoppedError

    def leave(self, refusal: str | None) -> str | None:
        """Wait for the others, so that torchrun ends none too soon. Gives the refusal of the lowest rank, if any."""
        self._outbox.append(("leave", refusal))
        self._thread.join()
        if self._failure and not refusal:
            raise self._failure
        given = sorted((self._left | {self.rank: refusal}).items())
        return next((f"Worker {rank}: {said}" if rank else said for rank, said in given if said), None)

    def close(self) -> None:
        """End our thread and gloo's, which last while a group is held. One still at work as Python exits aborts it."""
        import torch.distributed as dist

        self._closing.set()
        self._thread.join()
        dist.destroy_process_group()
        del self._group

    def _exchange(self) -> None:
        try:
            while len(self._left) < self.size and not self._closing.wait(_PAUSE):
                received = self._swapped([self._outbox.popleft() for _ in range(len(self._outbox))])
                with self._news:
                    for rank, messages in enumerate(received):
                        for kind, value in messages:
                            self._take(rank, kind, value)
                    self._news.notify_all()
        except Exception as error:  # which the main thread raises
            with self._news:
                self._failure = error
                self._news.notify_all()

    def _swapped(self, messages: list[tuple[str, Any]]) -> list[Any]:
        import torch.distributed as dist

        received: list[Any] = [None] * self.size
        with suppress(RuntimeError):  # and not chained, since its traceback holds the group
            dist.all_gather_object(received, messages, self._group)
            return received
        raise LostError(
            "A worker was lost. Run the command again, with any number of workers, and it resumes from the store."
        )

    def _take(self, rank: int, kind: str, value: Any) -> None:
        if kind == "post":
            self.on_post(value)
        elif kind == "gather":
            self._gathered[rank].append(value)
        else:
            self._left[rank] = value


_team: ContextVar[Team | None] = ContextVar("team", default=None)


def current_team() -> Team:
    """That of the `together` block around this call. A program that torchrun started has its own uses for its ranks."""
    return _team.get() or Team()


@contextmanager
def together() -> Iterator[Team]:
    """Enter it before torch is imported. A refusal by any worker inside the block becomes that of them all."""
    rank, size = launched_as()
    if size < 2:
        yield Team()
        return
    _restore_threads()
    refusal = None
    with closing(_Workers(rank, size)) as team:
        token = _team.set(team)
        try:
            yield team
        except _StoppedError:
            pass
        except LostError:
            raise
        except BittrueError as error:
            refusal = str(error)
        except Exception as error:
            team.leave(f"It failed with {error!r}.")
            raise
        finally:
            _team.reset(token)
        if agreed := team.leave(refusal):
            raise BittrueError(agreed)


def _restore_threads() -> None:
    """Undo the OMP_NUM_THREADS=1 that torchrun adds, since the last bits of torch's sums depend on that count."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Threads that spin would starve the other workers.
    if os.environ.get("OMP_NUM_THREADS") == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(psutil.Error):
            if "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():  # as torchrun itself was started
                del os.environ["OMP_NUM_THREADS"]
