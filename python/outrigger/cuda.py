"""Kernels written in CUDA C++, on `<outrigger/device.cuh>`."""

import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from outrigger import _arguments, _native
from outrigger._arguments import Argument
from outrigger.errors import InvalidArgumentError
from outrigger.grid import Grid
from outrigger.memory import Window

_POINTER_BYTES = 8
_MEMORY_BYTES = 16


def include_dir() -> str:
    """The folder to give nvcc or NVRTC with `-I`."""
    return str(Path(__file__).parent / "include")


@functools.cache
def compiler_options() -> tuple[str, ...]:
    """What nvcc, NVRTC or CuPy needs to compile a kernel on the header."""
    digest = hashlib.sha256()
    for header in sorted(Path(include_dir()).glob("outrigger/*.cuh")):
        digest.update(header.read_bytes())
    # CuPy's cache goes by a kernel's source and options, and would outlast an upgrade.
    return ("-std=c++17", f"-I{include_dir()}", f"-DOUTRIGGER_HEADERS=0x{digest.hexdigest()[:8]}")


class CudaKernel:
    """A kernel whose first parameter is an `outrigger::Comm`, for `Communicator.launch`.

    An `outrigger::Window<T>` takes a `Window`. An `outrigger::Memory<T>` or a pointer takes any
    tensor. A Python `int` is an integer, and a `float` a float, of the parameter's size; any other
    value is passed as its bytes. Compiled code keeps no types, so only the sizes are checked.
    """

    def __init__(self, image: bytes | str | os.PathLike[str], name: str) -> None:
        """The `extern "C"` kernel `name` in PTX, a cubin or a fatbin, or in a file of one."""
        data = image if isinstance(image, bytes) else Path(image).read_bytes()
        self._adopt(_native.Kernel.in_image(data, name, True), name)

    def _adopt(self, native: _native.Kernel, name: str) -> None:
        self.name = name
        self._native = native
        self._sizes: list[int] | None = None

    @classmethod
    def _of_cupy(cls, kernel: Any, device: int | None) -> "CudaKernel":
        """A `cupy.RawKernel`, which CuPy compiles and loads for each device."""
        import cupy

        if device is None:
            raise InvalidArgumentError(f"{kernel.name} needs the CUDA back end")
        with cupy.cuda.Device(device):
            function = kernel.kernel
        adopted = cls.__new__(cls)
        adopted._adopt(_native.Kernel.loaded(function.ptr, kernel.name, function), kernel.name)
        return adopted

    def _bind(
        self, rank: _native.Rank, grid: Grid, arguments: Sequence[Any], stream: int | None
    ) -> list[Argument]:
        if self._sizes is None:
            self._sizes = self._native.parameter_sizes(rank, grid._flatten())
        if self._sizes[:1] != [_native.COMM_BYTES]:
            raise InvalidArgumentError(f"{self.name}'s first parameter is no outrigger::Comm")
        _arguments.check_count(self.name, self._sizes[1:], arguments)
        bound: list[Argument] = [None]
        for index, (size, value) in enumerate(zip(self._sizes[1:], arguments, strict=True), 1):
            bound.append(_pass(rank, f"parameter {index} of {self.name}", size, value, stream))
        return bound


def _pass(rank: _native.Rank, name: str, size: int, value: Any, stream: int | None) -> Argument:
    if hasattr(value, "__dlpack__"):
        if size == _native.WINDOW_BYTES:
            window: Window = _arguments.window(name, value)
            return ("window", window, window.itemsize)
        if size not in (_POINTER_BYTES, _MEMORY_BYTES):
            raise TypeError(f"{name} is a value of {size} bytes, and was given a tensor")
        is_pointer = size == _POINTER_BYTES
        array = rank.borrow(value, name, is_pointer, stream)
        return ("pointer" if is_pointer else "memory", array, array.itemsize)
    if type(value) in (bool, int, float):
        kind = f"{'f' if isinstance(value, float) else 'i' if value < 0 else 'u'}{8 * size}"
        if kind in _arguments.FORMATS:
            return _arguments.number(name, value, kind)
    return _arguments.raw(name, value, size)
