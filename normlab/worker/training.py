"""Trains a small model around a norm, in the case's mode and over its memory."""

from normlab.ops.norm import training
from normlab.ops.norm.op import NormOp
from normlab.worker import memory
from normlab.worker.internals.compiler import compiling


def loss_curve(op: NormOp, steps: int) -> list[float]:
    model = training.SmallModel(op)
    with compiling(op.function, op.case.mode) as (norm, _), memory.holding(op.case.memory, op.device):
        return [model.step(norm) for _ in range(steps)]
