"""Has Triton compile a kernel, and launches its cubin as any other, with a mover beside it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import triton
import triton.language as tl
from triton.runtime import _allocation

from outrigger import _arguments, _native, memory
from outrigger._arguments import Argument
from outrigger.errors import InvalidArgumentError
from outrigger.grid import Grid
from outrigger.triton._assembly import DIGEST, LIBRARY
from outrigger.triton._types import Comm, Window

# Triton takes a parameter's type from its value, and specializes on 1 and on multiples of 16.
_INT32, _INT64 = 3, 2**32 + 3
_COMM = Comm(_INT32, _INT32, (_INT64,) * LIBRARY["comm_words"], tl.constexpr(DIGEST))
_HANDLE = (_INT64,) * LIBRARY["handle_words"]
_KINDS = {"u1": "u8", "i1": "u8", "fp16": "f16", "fp32": "f32", "fp64": "f64"}
_NULL = bytes(8)

_loaded: WeakKeyDictionary[Any, _native.Kernel] = WeakKeyDictionary()


class Prepared(NamedTuple):
    """A launch that has been compiled and bound."""

    compiled: Any
    grid: Grid
    arguments: list[Argument]


def launch(
    rank: _native.Rank,
    kernel: Any,
    grid: Any,
    args: Sequence[Any],
    options: Mapping[str, Any],
    stream: int | None,
) -> _native.Launch:
    """`Communicator.launch`, for a `@triton.jit` function."""
    if rank.device is None:
        raise InvalidArgumentError("a Triton kernel needs the CUDA back end")
    compiled, grid, arguments = prepare(rank, kernel, grid, args, options, stream)
    native = _loaded.get(compiled)
    if native is None:
        native = _native.Kernel.in_image(compiled.asm["cubin"], compiled.name, False)
        # The driver reads as many bytes as the kernel declares, whatever it is given.
        if native.parameter_sizes(rank, grid._flatten()) != sizes_of(arguments):
            raise InvalidArgumentError(
                f"Triton {triton.__version__} gave {compiled.name} other parameters than "
                "Outrigger expects; it is tested with Triton 3.6"
            )
        _loaded[compiled] = native
    return native.launch(rank, grid._flatten(), arguments, True, stream)


def prepare(
    rank: _native.Rank,
    kernel: Any,
    grid: Any,
    args: Sequence[Any],
    options: Mapping[str, Any],
    stream: int | None,
) -> Prepared:
    """All of a launch that needs no GPU."""
    if not isinstance(kernel, triton.JITFunction):
        raise TypeError(
            f"a {type(kernel).__name__} launches its kernel itself, with no mover; "
            "pass the `@triton.jit` function, and its configuration as keywords"
        )
    names = kernel.arg_names
    if len(args) >= len(names):
        _arguments.check_count(kernel.__name__, names[1:], args)
    pairs = zip(names[1:], args, strict=False)
    positional = [_COMM, *(_for_triton(rank, *it, stream) for it in pairs)]
    keywords = {name: _for_triton(rank, name, value, stream) for name, value in options.items()}
    compiled = kernel.run(*positional, grid=None, warmup=True, **keywords)

    about = compiled.metadata
    if about.num_ctas != 1 or about.profile_scratch_size > 0:
        raise InvalidArgumentError("Outrigger launches no kernel with clusters or instrumentation")
    values = {it.name: it.default for it in kernel.params}
    values |= {**keywords, **dict(zip(names, positional, strict=False))}
    grid = _grid_of(grid(values) if callable(grid) else grid, about)
    arguments = [
        argument
        for name, kind in compiled.src.signature.items()
        for argument in _bind(rank, name, kind, values[name])
    ]
    return Prepared(compiled, grid, [*arguments, _scratch(rank, about, grid, stream), _NULL])


def sizes_of(arguments: Sequence[Argument]) -> list[int]:
    """The bytes in each parameter that they are passed as."""
    sizes = []
    for it in arguments:
        if isinstance(it, bytes):
            sizes.append(len(it))
        else:
            size = _native.COMM_BYTES if it is None else _native.WINDOW_BYTES
            sizes += [8] if it and it[0] == "pointer" else [8] * (size // 8)
    return sizes


def _for_triton(rank: _native.Rank, name: str, value: Any, stream: int | None) -> Any:
    """What Triton specializes the kernel on. It takes an `Array` as it does a tensor."""
    if isinstance(value, memory.Window):
        return Window(value, _INT64, _HANDLE)
    if isinstance(value, tuple):
        parts = [_for_triton(rank, name, part, stream) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return rank.borrow(value, f"`{name}`", True, stream) if hasattr(value, "__dlpack__") else value


def _bind(rank: _native.Rank, name: str, kind: Any, value: Any) -> Iterator[Argument]:
    if kind == "constexpr":
        return
    if value is _COMM:
        yield from (_arguments.number(name, it, "i32") for it in (rank.rank, rank.ranks))
        yield None
    elif isinstance(value, Window):
        yield ("window", value.data, value.data.itemsize)
    elif isinstance(value, tuple):
        for part in zip(kind, value, strict=True):
            yield from _bind(rank, name, *part)
    elif isinstance(value, _native.Array):
        yield ("pointer", value, value.itemsize)
    elif _KINDS.get(kind, kind) in _arguments.FORMATS:
        yield _arguments.number(f"`{name}`", value, _KINDS.get(kind, kind))
    else:
        raise TypeError(f"`{name}` is a {type(value).__name__}, which Outrigger cannot pass")


def _grid_of(given: Any, about: Any) -> Grid:
    grid = given if isinstance(given, Grid) else Grid(given)
    if grid.threads is not None or grid.shared_bytes != 0:
        raise InvalidArgumentError("Triton chooses threads and shared memory; give it `num_warps`")
    all_at_once = grid.all_at_once or about.launch_cooperative_grid
    threads = 32 * about.num_warps
    return replace(grid, threads=threads, shared_bytes=about.shared, all_at_once=all_at_once)


def _scratch(rank: _native.Rank, about: Any, grid: Grid, stream: int | None) -> Argument:
    """The memory in which a kernel builds tensor descriptors, from `triton.set_allocator`."""
    if about.global_scratch_size == 0:
        return _NULL
    x, y, z = grid._flatten()[0]
    allocate = _allocation._allocator.get()
    tensor = allocate(x * y * z * about.global_scratch_size, about.global_scratch_align, stream)
    return ("pointer", rank.borrow(tensor, "Triton's scratch memory", True, stream), 1)
