"""One rank of a job: making it, its memory, its kernels and its end."""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from outrigger import _native
from outrigger._collectives import Collectives
from outrigger._native import Launch
from outrigger._streams import Stream, resolve
from outrigger.cuda import CudaKernel
from outrigger.errors import Error, InvalidArgumentError
from outrigger.gin import Gin
from outrigger.grid import Grid
from outrigger.memory import Buffer, Shape, Tensor, Window, dimensions, dtype_name
from outrigger.rust import RustKernel

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Settings(TypedDict, total=False):
    """The keywords of a new communicator. One that is left out comes from its variable.

    The manual's page of settings has each one's meaning, default and limits.
    """

    backend: Literal["auto", "cpu", "cuda"]
    device: int
    devices: Sequence[int]
    """The GPUs between which `local` divides its ranks."""
    timeout: float | str | None
    """The bound on every wait: seconds, or text such as "500ms". None means no bound."""
    join_timeout: float | str | None
    mover: str
    transport: str
    rdma: str
    algorithm: str
    reduction_order: str
    collective_blocks: int
    mover_blocks: int
    boost_blocks: int
    contexts: int
    signals: int
    counters: int
    channels: int
    queue_depth: int
    fifo_depth: int
    seed: int


def _spelled(settings: Mapping[str, object]) -> dict[str, object]:
    """The settings, with limits as the variables spell them."""
    spelled = dict(settings)
    for name in {"timeout", "join_timeout"} & spelled.keys():
        limit = spelled[name]
        if limit is None or isinstance(limit, int | float):
            spelled[name] = "none" if limit is None else f"{limit:.9f}s"
    return spelled


def _close_forgotten(rank: _native.Rank) -> None:
    try:
        # After an uncaught exception, the peers should not be waited for.
        rank.close(not hasattr(sys, "last_value"))
    except Error as error:
        warnings.warn(f"rank {rank.rank} was never closed, and failed: {error}", stacklevel=1)


class Communicator(Collectives):
    """One rank of a job. Its launches run in order, whichever streams they are in.

    Make one with `from_env`, `from_torch`, `join` or `local`. Use it in `with`, or call `close`.
    A fault on any rank ends every wait, and the next call that waits or launches raises it.
    """

    def __init__(self, rank: _native.Rank) -> None:
        if not isinstance(rank, _native.Rank):
            raise TypeError("make a Communicator with from_env, from_torch, join or local")
        self._rank = rank
        self.rank = rank.rank
        """This rank's number."""
        self.ranks = rank.ranks
        """How many ranks the job has."""
        self.device = rank.device
        self._finalizer = weakref.finalize(self, _close_forgotten, rank)

    @classmethod
    def local(cls, ranks: int, **settings: Unpack[Settings]) -> list[Communicator]:
        """All the ranks of a job, in this process. Make their calls in a `group`."""
        return [cls(rank) for rank in _native.Rank.local(ranks, _spelled(settings))]

    @classmethod
    def from_env(cls, **settings: Unpack[Settings]) -> Communicator:
        """This process's rank under `outrigger run`, `torchrun`, `mpirun` or `srun`.

        It waits for the others. Without a launcher it is the only rank.
        """
        return cls(_native.Rank.from_env(_spelled(settings)))

    @classmethod
    def join(cls, id: str, rank: int, ranks: int, **settings: Unpack[Settings]) -> Communicator:
        """`rank` of the `ranks` that share `id`, from `unique_id`. It waits for the others."""
        return cls(_native.Rank.join(id, rank, ranks, _spelled(settings)))

    @classmethod
    def from_torch(cls, group: Any = None, **settings: Unpack[Settings]) -> Communicator:
        """The ranks of a `torch.distributed` group, by default all, each on its current GPU.

        Every member calls this. The group, of any back end, only carries the id.
        """
        import torch
        import torch.distributed as distributed

        rank = distributed.get_rank(group)
        if rank < 0:
            raise InvalidArgumentError("this process is not in that group")
        if settings.get("backend") != "cpu" and torch.cuda.is_available():
            settings.setdefault("device", torch.cuda.current_device())
        first = 0 if group is None else distributed.get_global_rank(group, 0)
        ids = [unique_id() if rank == 0 else ""]
        distributed.broadcast_object_list(ids, first, group)
        return cls.join(ids[0], rank, distributed.get_world_size(group), **settings)

    def buffer(self, shape: Shape, dtype: object = "float32") -> Buffer:
        """Zeroed memory. `dtype` is PyTorch's, NumPy's, or the name of one."""
        at = resolve(None, self.device)
        return Buffer(self._rank.allocate(dimensions(shape), dtype_name(dtype), False, None, at))

    def window(self, shape: Shape, dtype: object = "float32", *, name: str | None = None) -> Window:
        """This rank's part, zeroed, of the job's next window.

        All ranks make the same windows in the same order. Their shapes may differ; if their
        dtypes or names do, the first launch that uses them is a fault. Large collectives are
        fastest on windows, and on tensors that view them.
        """
        at = resolve(None, self.device)
        return Window(self._rank.allocate(dimensions(shape), dtype_name(dtype), True, name, at))

    def window_from_tensor(self, tensor: Tensor, *, name: str | None = None) -> Window:
        """As `window`, over a contiguous tensor's memory, which it keeps alive."""
        at = resolve(None, self.device, tensor)
        return Window(self._rank.window_from_tensor(tensor, name, at))

    def gin(self, context: int = 0) -> Gin:
        """GIN context number `context`, for the host's own puts, signals and waits."""
        return Gin(self._rank, context)

    def launch(
        self, kernel: Any, grid: Any, /, *args: Any, stream: Stream | None = None, **options: Any
    ) -> Launch:
        """Starts `kernel`, with a mover beside it, and gives it its `Comm` and then `args`.

        `kernel` is a `RustKernel`, a `CudaKernel`, a `cupy.RawKernel` or a `@triton.jit` function,
        and `grid` a `Grid`. Triton's may also be what goes in `kernel[grid]`, and `options` are
        its keyword arguments.
        """
        tensors = (it for it in args if hasattr(it, "__dlpack__") and not isinstance(it, Buffer))
        at = resolve(stream, self.device, next(tensors, None))
        libraries = {it.__module__.partition(".")[0] for it in type(kernel).__mro__}
        if "triton" in libraries:
            from outrigger.triton._launch import launch

            return launch(self._rank, kernel, grid, args, options, at)
        if "cupy" in libraries and hasattr(type(kernel), "kernel"):
            kernel = CudaKernel._of_cupy(kernel, self.device)
        if not isinstance(kernel, RustKernel | CudaKernel):
            raise TypeError(f"a {type(kernel).__name__} is not a kernel that Outrigger can launch")
        if options:
            raise TypeError(f"{kernel.name} takes no keyword arguments: {', '.join(options)}")
        if not isinstance(grid, Grid):
            raise TypeError(f"{kernel.name} needs a Grid(blocks, threads), not {grid!r}")
        arguments = kernel._bind(self._rank, grid, args, at)
        return kernel._native.launch(self._rank, grid._flatten(), arguments, False, at)

    def synchronize(self, *, stream: Stream | None = None) -> None:
        """Waits for this rank's launches, and for all in the stream. Raises its fault, if any."""
        self._rank.synchronize(resolve(stream, self.device))

    def check(self) -> None:
        """Raises the communicator's fault, if it has one. It waits for no launch."""
        self._rank.check()

    def abort(self) -> None:
        """Faults the communicator, which ends every wait on every rank."""
        self._rank.abort()

    def shrink(self, excluded: Sequence[int] = ()) -> Communicator:
        """A new job of the ranks that are left, less `excluded`. All of those call this."""
        return type(self)(self._rank.shrink(excluded))

    @property
    def parent_ranks(self) -> list[int]:
        """After `shrink`, each rank's number in the job before."""
        return self._rank.parent_ranks

    def close(self, *, wait: bool = True) -> None:
        """Waits until all that it posted has landed, and leaves the job. Raises its fault, if any.

        Without `wait`, a launch that is still running aborts the job, and nothing is raised.
        """
        if self._finalizer.detach():
            self._rank.close(wait)

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(wait=kind is None)

    def __repr__(self) -> str:
        place = "the CPU" if self.device is None else f"cuda:{self.device}"
        return f"<Communicator: rank {self.rank} of {self.ranks}, on {place}>"


def unique_id(address: str | None = None) -> str:
    """A new id for `Communicator.join`. This process listens for the ranks, at the IP `address`."""
    return _native.unique_id(address)


class _Group:
    # A generator's context manager would cost a good part of a launch.
    def __enter__(self) -> None:
        _native.group_start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _native.group_end(kind is not None)


def group() -> AbstractContextManager[None]:
    """Records this thread's launches, and starts them together at the end of the `with`.

    That is how one thread drives several ranks, and how sends and receives wait for each other.
    After an exception, none of them starts.
    """
    return _Group()
