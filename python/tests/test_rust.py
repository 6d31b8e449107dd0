"""The kernels of the Rust examples, launched from Python."""

import os
import re

import numpy
import pytest
from support import EXAMPLES, listed, local, need, need_gpu, run

import outrigger
from outrigger import Grid


@pytest.fixture(scope="module")
def module():
    return outrigger.Module(need("ptx", os.environ.get("OUTRIGGER_TEST_EXAMPLES_PTX")))


def test_a_kernel_shows_its_parameters(module):
    assert "ball: Window<u32>, rounds: u32, nanos: Memory<u64>)" in repr(module["rally"])
    with pytest.raises(KeyError, match=r"no kernel rallye; the module has .*_rally"):
        module["rallye"]


def test_the_example_knows_the_size_of_a_slot(module):
    """The example itself runs only on a GPU."""
    stated = re.search(r"SLOT_BYTES = .* (\d+)", (EXAMPLES / "rust_from_torch.py").read_text())
    sizes = {it.name: it.element_size for it in module["layer"]._parameters}
    assert int(stated[1]) == sizes["slots"]


def test_another_file_is_not_a_module():
    with pytest.raises(ValueError, match="is not the PTX of a crate"):
        outrigger.Module(__file__)


def test_each_argument_is_checked(module, cpu):
    ball, nanos = cpu.window(4, "uint32"), numpy.zeros(1, "uint64")
    for arguments, kind, message in [
        ((ball, 1), TypeError, "takes 3 arguments after its Comm, not 2"),
        ((nanos, 1, nanos), TypeError, "`ball` of .* is a window.*given ndarray"),
        ((cpu.window(4), 1, nanos), ValueError, "is Window<u32>, and was given float32"),
        ((ball, 1.5, nanos), TypeError, "`rounds` of .* is u32, and was given float"),
        ((ball, 2**32, nanos), ValueError, "u32, which cannot hold 4294967296"),
        ((ball, -1, nanos), ValueError, "u32, which cannot hold -1"),
        ((ball, 1, numpy.zeros(1)), ValueError, "is Memory<u64>, and was given float64"),
        ((ball, 1, nanos), outrigger.Error, "needs the CUDA back end"),
    ]:
        with pytest.raises(kind, match=message):
            cpu.launch(module["rally"], Grid(1, 32), *arguments)


def test_two_ranks_rally(module):
    need_gpu()
    with local(2, "cuda") as comms:
        balls = [comm.window(100, "uint32") for comm in comms]

        def play(comm):
            nanos = comm.buffer(1, "uint64")
            return comm.launch(module["rally"], Grid(1, 64), balls[comm.rank], 50, nanos)

        run(comms, play)
        assert listed(balls[0]) == [100] * 100
