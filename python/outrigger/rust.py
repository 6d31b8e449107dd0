"""Kernels written in Rust, loaded from their crate's PTX."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from outrigger import _arguments, _native
from outrigger._arguments import Argument
from outrigger.errors import InvalidArgumentError
from outrigger.grid import Grid

_DESCRIPTION = re.compile(r"^// outrigger\.kernel (\w+) \d+ ([\d ]+) (\S.*)$", re.MULTILINE)
_ARRAY = re.compile(r"(?:\w*::)*(Window|Memory)<(?:\w*::)*(.+)>")
_ALIASES = {"usize": "u64", "isize": "i64", "Rank": "u32", "Signal": "u32", "Counter": "u32"}
_DTYPES = {
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "F16": "float16",
    "bf16": "bfloat16",
    "Bf16": "bfloat16",
    "F8E4M3": "float8_e4m3fn",
    "F8E5M2": "float8_e5m2",
}


class _Parameter(NamedTuple):
    name: str
    type: str
    size: int
    element_size: int
    """0 unless it is a `Window` or a `Memory`."""


class RustKernel:
    """One kernel of a `Module`, for `Communicator.launch`, which checks each argument's type.

    A `Window<T>` takes a `Window`, and a `Memory<T>` any tensor, both of `T`'s dtype; `u8` takes
    any. A number takes a Python number that fits. Any other type takes its bytes.
    """

    def __init__(self, ptx: bytes, name: str, parameters: Sequence[_Parameter]) -> None:
        self.name = name
        """The entry point's name: the crate's, an underscore, and the function's."""
        self._native = _native.Kernel.in_image(ptx, name, False)
        self._parameters = parameters

    def __repr__(self) -> str:
        parameters = ", ".join(f"{it.name}: {it.type}" for it in self._parameters)
        return f"<kernel {self.name}({parameters})>"

    def _bind(
        self, rank: _native.Rank, grid: Grid, arguments: Sequence[Any], stream: int | None
    ) -> list[Argument]:
        parameters = self._parameters[1:]
        _arguments.check_count(self.name, parameters, arguments)
        pairs = zip(parameters, arguments, strict=True)
        return [None, *(self._pass(rank, *it, stream) for it in pairs)]

    def _pass(
        self, rank: _native.Rank, parameter: _Parameter, value: Any, stream: int | None
    ) -> Argument:
        name = f"`{parameter.name}` of {self.name}"
        kind = parameter.type.rpartition("::")[2]
        if kind == "Fifo":
            raise InvalidArgumentError(f"{name} is a Fifo, which only Rust can make")
        if parameter.element_size == 0:
            kind = _ALIASES.get(kind, kind)
            if kind in _arguments.FORMATS:
                return _arguments.number(name, value, kind)
            return _arguments.raw(name, value, parameter.size)

        is_window = parameter.size == _native.WINDOW_BYTES
        array = (
            _arguments.window(name, value) if is_window else rank.borrow(value, name, False, stream)
        )
        # An alias hides the element's type, but not its size.
        element = match[2] if (match := _ARRAY.fullmatch(parameter.type)) else ""
        if element != "u8" and _DTYPES.get(element, array.dtype) != array.dtype:
            raise InvalidArgumentError(f"{name} is {parameter.type}, and was given {array.dtype}")
        size = parameter.element_size
        if array.nbytes % size or array.data_ptr() % min(size & -size, 16):
            raise InvalidArgumentError(
                f"{name} has elements of {size} bytes, and was given {array.nbytes} bytes "
                f"at {array.data_ptr():#x}, which are not whole and aligned ones"
            )
        return ("window" if is_window else "memory", array, size)


class Module(Mapping[str, RustKernel]):
    """A Rust crate's kernels, by their functions' names or their entry points'."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Loads the PTX that `outrigger-build`, of this same version, has made of a crate."""
        ptx = Path(path).read_bytes()
        text = ptx.decode(errors="replace").replace("\r\n", "\n")
        self._kernels: dict[str, RustKernel] = {}
        for name, sizes, described in _DESCRIPTION.findall(text):
            parameters = []
            for size, word in zip(sizes.split(), described.split(), strict=False):
                if match := re.fullmatch(r"(\w*):(.+):(\d+)", word):
                    parameters.append(_Parameter(match[1], match[2], int(size), int(match[3])))
            if len(parameters) != len(sizes.split()) or parameters[0].size != _native.COMM_BYTES:
                raise InvalidArgumentError(f"{path} is from another version of Outrigger")
            self._kernels[name] = RustKernel(ptx, name, parameters)
        if not self._kernels:
            raise InvalidArgumentError(f"{path} is not the PTX of a crate of Outrigger's kernels")

    @classmethod
    def build(
        cls, crate: str | os.PathLike[str], target_dir: str | os.PathLike[str] | None = None
    ) -> "Module":
        """Compiles the kernel crate in the folder `crate`, if it has changed, and loads it.

        That needs Rust. `target_dir` is Cargo's, by default `target` in the crate's folder.
        """
        return cls(_native.compile_crate(Path(crate), Path(target_dir or Path(crate, "target"))))

    def __getitem__(self, name: str) -> RustKernel:
        names = [it for it in self._kernels if it.endswith(f"_{name}")]
        if name in self._kernels or names:
            # All start with the crate's name, so the shortest has nothing else before `name`.
            return self._kernels.get(name) or self._kernels[min(names, key=len)]
        raise KeyError(f"there is no kernel {name}; the module has {', '.join(self._kernels)}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)
