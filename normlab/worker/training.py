"""Trains a small model around a norm, in the case's mode and over its memory."""

from normlab.ops.norm import training
from normlab.ops.norm.op import NormOp
from normlab.worker import memory
from normlab.worker.internals.compiler import compiling
from normlab.worker.internals.curing import curing


def loss_curve(op: NormOp, steps: int) -> list[dict[str, float]]:
    model = training.SmallModel(op)
    with (
        curing(model.loss, op.case.usage.cure) as (loss, options),
        compiling(loss, op.case.mode, **options) as (loss, _),
        memory.holding(op.case.memory, op.device),
    ):
        return [model.step(loss) for _ in range(steps)]
