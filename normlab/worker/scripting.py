"""The worker's share of a reproducer: the op's call as Python, and its tensors as files."""

import io
from collections.abc import Sequence
from typing import Any

import torch

from normlab.core.cases import OVERLAPPING, UPDATED
from normlab.core.profile import ScriptParts
from normlab.judging.precision import autocasting
from normlab.subjects import neighbours, operands, steps
from normlab.subjects.op import KernelOp, Tensors
from normlab.subjects.source import source_of
from normlab.worker.jobs import WriteScript


def _saved(tensors: Tensors) -> bytes:
    stream = io.BytesIO()
    torch.save(operands.copies(tensors, device="cpu"), stream)
    return stream.getvalue()


def _files(ops: list[KernelOp], earlier: Sequence[KernelOp], checked: tuple[str, ...]) -> dict[str, bytes]:
    files = {f"earlier {number}": op.inputs() for number, op in enumerate(earlier)}
    if ops[0].case.usage.sequence in (OVERLAPPING, UPDATED):
        files["others"] = ops[0].inputs(disturbing=True)
    for number, op in enumerate(ops):
        truth = op.truth() if checked else {}
        files[f"inputs {number}"] = op.inputs()
        files[f"expected {number}"] = {name: truth[name] for name in checked if name in truth}
    return {name: _saved(tensors) for name, tensors in files.items()}


def script_parts(ops: list[KernelOp], job: WriteScript) -> ScriptParts:
    """The ops differ only in their seeds."""
    op, usage = ops[0], job.case.usage
    source, earlier = op.source(), op.earlier()
    sequence, options = steps.sequence_for(usage)
    helpers: list[Any] = [operands.Activation, operands.as_in_a_model, steps.Step, *source.helpers]
    helpers += [autocasting] * usage.autocast + [neighbours.donated_storages] * job.is_donated
    helpers += [neighbours.between_layers, neighbours.with_layers] * job.is_embedded
    keywords = "".join(f", {name}={value}" for name, value in options.items())
    stepping = f'{sequence.__name__}(new, inputs, partial(load, "others"){keywords})'
    limits = op.limits() if job.checked is None or job.checked else {}
    outputs = tuple(name for name in limits if name not in op.gradient_names.values())
    checked = outputs if job.checked is None else job.checked
    return ScriptParts(
        helpers=source_of(*helpers, *[sequence] * (sequence is not steps.alone)),
        setup=source.setup,
        call=source.call,
        earlier=[each.source().call for each in earlier],
        roles=op.roles(),
        sequence="new(inputs()).forward().backward()" if sequence is steps.alone else stepping,
        limits={name: limits[name] for name in checked if name in limits},
        files={} if source.remaking else _files(ops, earlier, checked),
        remaking=source.remaking,
        needs=source.needs,
    )
