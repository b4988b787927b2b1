"""Trains a small model around a norm, in the case's mode and over its memory."""

from normlab.hooks.compiler import compiling
from normlab.hooks.curing import curing
from normlab.subjects.norm import training
from normlab.subjects.norm.op import NormOp
from normlab.worker import memory


def loss_curve(op: NormOp, steps: int) -> list[dict[str, float]]:
    model = training.SmallModel(op)
    with (
        curing(model.loss, op.case.usage.cure) as (loss, options),
        compiling(loss, op.case.mode, **options) as (loss, _),
        memory.holding(op.case.memory, op.device),
    ):
        return [model.step(loss) for _ in range(steps)]
