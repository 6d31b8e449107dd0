"""PyTorch's and CuPy's streams and graphs, on a GPU."""

import numpy
import pytest
from support import local, need_gpu, need_module, output_of, python

import outrigger

torch = need_gpu()


def all_reduce(comms, values):
    with outrigger.group():
        for comm in comms:
            comm.all_reduce(values[comm.rank])


def test_a_collective_goes_in_the_current_stream():
    with local(2, "cuda") as comms, torch.cuda.stream(torch.cuda.Stream()):
        values = torch.zeros(2, 4096, dtype=torch.bfloat16, device="cuda")
        for _ in range(2):
            torch.cuda._sleep(50_000_000)
            values += 1
            all_reduce(comms, values)
        assert (values + 1).unique().tolist() == [7]


def test_a_collective_on_cupys_arrays_goes_in_cupys_stream():
    cupy = need_module("cupy")
    with local(2, "cuda") as comms, cupy.cuda.Stream(non_blocking=True) as stream:
        values = cupy.from_dlpack(comms[0].buffer((2, 4096)))
        for _ in range(2):
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                torch.cuda._sleep(50_000_000)
            values += 1
            all_reduce(comms, values)
        assert set(values.get().ravel()) == {6}


def test_a_collective_is_captured_and_replayed():
    with local(2, "cuda") as comms:
        values, graph = torch.zeros(2, 1000, device="cuda"), torch.cuda.CUDAGraph()
        all_reduce(comms, values)
        with torch.cuda.graph(graph):
            values += 1
            all_reduce(comms, values)
        for _ in range(10):
            graph.replay()
        assert values.unique().tolist() == [2**11 - 2]


def test_memory_that_cuda_allocates_during_a_capture_is_taken(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    code = """
        import outrigger, torch
        comms = outrigger.Communicator.local(2, backend="cuda")
        total, graph = torch.zeros(1000, device="cuda"), torch.cuda.CUDAGraph()
        def step():
            values = [total + 1 for _ in comms]
            with outrigger.group():
                for comm in comms:
                    comm.all_reduce(values[comm.rank])
            total.copy_(values[1])
        step()
        with torch.cuda.graph(graph):
            step()
        for _ in range(3):
            graph.replay()
        print(torch.cuda.get_allocator_backend(), total.unique().tolist())
    """
    assert "cudaMallocAsync [30.0]" in output_of(python(code))


def test_a_parameter_is_reduced_without_detaching_it():
    with local(2, "cuda") as comms:
        values = [torch.nn.Parameter(torch.ones(8, device="cuda")) for _ in comms]
        all_reduce(comms, values)
        assert values[0].tolist() == [2] * 8


def test_a_tensor_on_the_wrong_device_is_refused(gpu, cpu):
    for on_cpu in (torch.ones(4), numpy.ones(4)):
        with pytest.raises(ValueError, match="is on the CPU, and the communicator on cuda:0"):
            gpu.all_reduce(on_cpu)
    with pytest.raises(ValueError, match="is on cuda:0, and the communicator on the CPU"):
        cpu.all_reduce(torch.ones(4, device="cuda"))
