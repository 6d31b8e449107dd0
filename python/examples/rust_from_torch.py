"""Calls a Rust kernel on PyTorch's tensors: a matrix product, an all-reduce and RMSNorm in one.

python rust_from_torch.py [PTX]

The kernel is `layer` in examples/src/tensor_parallel.rs. Without its crate's PTX, this compiles it.
"""

import sys
from pathlib import Path

import torch

import outrigger

RANKS, TOKENS = 4, 16
# The kernel's constants.
HIDDEN, INNER, THREADS, SLOT_BYTES = 512, 64, 128, 4352


def main() -> None:
    root = Path(__file__).parents[2]
    if len(sys.argv) > 1:
        module = outrigger.Module(sys.argv[1])
    else:
        module = outrigger.Module.build(root / "examples", root / "target")
    layer = module["layer"]
    print(layer)

    like = {"dtype": torch.bfloat16, "device": "cuda"}
    inputs = torch.randn(RANKS, TOKENS, INNER, **like)
    weights = torch.randn(RANKS, INNER, HIDDEN, **like)
    gains = torch.rand(HIDDEN, **like)
    outputs = torch.empty(RANKS, TOKENS, HIDDEN, **like)

    comms = outrigger.Communicator.local(RANKS, backend="cuda")
    slots = [comm.window(RANKS * TOKENS * SLOT_BYTES, torch.uint8) for comm in comms]
    grid = outrigger.Grid(TOKENS, THREADS)
    with outrigger.group():
        for rank, comm in enumerate(comms):
            comm.launch(layer, grid, inputs[rank], weights[rank], gains, slots[rank], outputs[rank])

    # The launches are in PyTorch's stream, so the comparison follows them.
    summed = (inputs.float() @ weights.float()).sum(0)
    expected = torch.nn.functional.rms_norm(summed, [HIDDEN], gains.float(), 1e-6)
    torch.testing.assert_close(outputs.float(), expected.expand_as(outputs), atol=0.02, rtol=0.02)
    for comm in comms:
        comm.close()
    print(f"all {RANKS} ranks match PyTorch")


if __name__ == "__main__":
    main()
