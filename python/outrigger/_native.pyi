from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias, final

from typing_extensions import Self, disjoint_base

__all__ = [
    "COMM_BYTES",
    "VERSION",
    "WINDOW_BYTES",
    "Array",
    "Gin",
    "Kernel",
    "Launch",
    "MoeExchange",
    "Rank",
    "compile_crate",
    "group_end",
    "group_start",
    "unique_id",
]

VERSION: str
COMM_BYTES: int
WINDOW_BYTES: int

_Grid: TypeAlias = tuple[list[int], list[int], int, bool, bool]

@disjoint_base
class Array:
    def __new__(cls, array: Array) -> Self: ...
    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each dimension."""
    @property
    def dtype(self) -> str:
        """The name of the elements' type, such as "float32"."""
    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
    @property
    def nbytes(self) -> int:
        """The bytes in all the elements."""
    def data_ptr(self) -> int:
        """The address of the first element."""
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

@final
class Launch:
    """A collective or a kernel that has been launched. Dropping this does not stop it."""

    def wait(self) -> None:
        """Waits until it has ended. Raises `FaultError` if the communicator has faulted."""
    def is_done(self) -> bool:
        """Whether it has ended. It does not wait; once it has ended, it raises as `wait` does."""

@final
class Rank:
    @staticmethod
    def local(ranks: int, settings: dict[str, object]) -> list[Rank]: ...
    @staticmethod
    def from_env(settings: dict[str, object]) -> Rank: ...
    @staticmethod
    def join(id: str, rank: int, ranks: int, settings: dict[str, object]) -> Rank: ...
    def shrink(self, excluded: Sequence[int]) -> Rank: ...
    @property
    def rank(self) -> int: ...
    @property
    def ranks(self) -> int: ...
    @property
    def device(self) -> int | None: ...
    @property
    def parent_ranks(self) -> list[int]: ...
    def allocate(
        self, shape: list[int], dtype: str, is_window: bool, name: str | None, stream: int | None
    ) -> Array: ...
    def window_from_tensor(self, tensor: object, name: str | None, stream: int | None) -> Array: ...
    def borrow(self, tensor: object, name: str, is_strided: bool, stream: int | None) -> Array: ...
    def collective(
        self,
        name: str,
        input: object,
        output: object,
        writes: bool,
        reduction: str | None,
        other: int,
        stream: int | None,
    ) -> Launch: ...
    def all_to_all_uneven(
        self, input: object, output: object, counts: list[Sequence[int]], stream: int | None
    ) -> Launch: ...
    def barrier(self, stream: int | None) -> Launch: ...
    def synchronize(self, stream: int | None) -> None: ...
    def check(self) -> None: ...
    def abort(self) -> None: ...
    def close(self, drain: bool) -> None: ...

@final
class Gin:
    def __new__(cls, rank: Rank, context: int) -> Self: ...
    def put(
        self,
        peer: int,
        to: tuple[Array, int],
        source: tuple[Array, int, int],
        signal: tuple[int, int] | None,
        stream: int | None,
    ) -> Launch: ...
    def signal(self, peer: int, signal: int, amount: int, stream: int | None) -> Launch: ...
    def wait_signal(self, signal: int, least: int, stream: int | None) -> Launch: ...
    def wait_next(self, signal: int, amount: int, stream: int | None) -> Launch: ...
    def flush(self, stream: int | None) -> Launch: ...

@final
class Kernel:
    @staticmethod
    def in_image(image: bytes, name: str, uses_header: bool) -> Kernel: ...
    @staticmethod
    def loaded(function: int, name: str, owner: object) -> Kernel: ...
    def parameter_sizes(self, rank: Rank, grid: _Grid) -> list[int]: ...
    def launch(
        self,
        rank: Rank,
        grid: _Grid,
        arguments: list[bytes | tuple[str, Array, int] | None],
        in_words: bool,
        stream: int | None,
    ) -> Launch: ...

def compile_crate(folder: Path, target_dir: Path) -> Path: ...
def group_start() -> None: ...
def group_end(cancel: bool) -> None: ...
def unique_id(address: str | None) -> str: ...

@final
class MoeExchange:
    def __new__(
        cls,
        rank: Rank,
        sizes: tuple[int, int, int, int],
        ranks_per_host: int | None,
        network_rows: int | None,
        blocks: int | None,
        result_rows: int,
    ) -> Self: ...
    def results(self) -> Array: ...
    @property
    def experts(self) -> tuple[int, int]: ...
    @property
    def route_len(self) -> int: ...
    def dispatch(
        self,
        step: str,
        named: dict[str, Any],
        layout: tuple[int, int | None],
        scaling: tuple[bool, bool],
        stream: int | None,
    ) -> Launch | None: ...
    def combine(
        self, step: str, named: dict[str, Any], zero_copy: bool, stream: int | None
    ) -> Launch | None: ...
