"""DTensors, on two real ranks. Run as a script, this file is one rank."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from layernorm_checks import assert_rounded_once
from norms import ADD_RMS_NORM
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

from normlab.emulation import driver
from triton_layernorm import LayerNorm, RMSNorm, rms_norm


def _sequence_parallel(ours, theirs, mesh, tokens, backend=None):
    torch.nn.init.normal_(theirs.weight)
    ours.load_state_dict(theirs.state_dict())
    parallelize_module(ours, mesh, SequenceParallel())
    x, dy = torch.randn(2, 2, tokens, 24)
    sharded, sharded_dy = (distribute_tensor(each, mesh, [Shard(1)]) for each in (x, dy))
    leaves = [sharded.requires_grad_(), *ours.parameters()]
    if backend:
        y = torch.compile(ours, fullgraph=True, backend=backend)(sharded)
        y.backward(sharded_dy)
    else:
        with CommDebugMode() as communication:
            y = ours(sharded)
            y.backward(sharded_dy)
        # The manual notes that backward gathers once on torch 2.8 if the shards are uneven.
        assert communication.get_total_counts() == 0 or (tokens % 2 and torch.__version__ < "2.14")
    gradients = [leaf.grad for leaf in leaves]
    assert (y.placements, gradients[1].placements) == ((Shard(1),), (Partial(),))
    expected = theirs(x.requires_grad_())
    torch.testing.assert_close(
        [each.full_tensor() for each in (y, *gradients)],
        [expected, *torch.autograd.grad(expected, [x, *theirs.parameters()], dy)],
    )


def _fused_add(mesh, x_placement, residual_placement):
    inputs = ADD_RMS_NORM.inputs(5, 24, torch.float32, "cpu")
    placements = {"x": x_placement, "residual": residual_placement, "weight": Shard(0)}
    sharded = {
        name: distribute_tensor(each, mesh, [placements.get(name, Replicate())])
        for name, each in inputs.items()
    }
    actual = {name: each.full_tensor() for name, each in ADD_RMS_NORM.results(sharded).items()}
    assert_rounded_once(actual, ADD_RMS_NORM.reference(inputs))


def _rank(rank, store):
    driver.enable()
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    _sequence_parallel(LayerNorm(24), torch.nn.LayerNorm(24), mesh, 4)
    _sequence_parallel(RMSNorm(24), torch.nn.RMSNorm(24), mesh, 5)
    _sequence_parallel(RMSNorm(24), torch.nn.RMSNorm(24), mesh, 4, "aot_eager")
    _fused_add(mesh, Shard(0), Replicate())
    _fused_add(mesh, Shard(1), Shard(0))  # the columns must be gathered
    with pytest.raises(RuntimeError, match="mixed torch.Tensor and DTensor"):
        rms_norm(distribute_tensor(torch.ones(2, 8), mesh, [Shard(0)]), (8,), torch.ones(8))
    dist.destroy_process_group()


@pytest.mark.long
def test_two_ranks_normalise_their_own_rows(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    commands = [[sys.executable, Path(__file__), str(rank), tmp_path / "store"] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    _rank(int(sys.argv[1]), sys.argv[2])
