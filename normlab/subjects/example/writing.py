"""An example's call as Python, for a reproducer."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from normlab.subjects.example import arguments, results, state
from normlab.subjects.example.arguments import Example
from normlab.subjects.example.subject import Subject
from normlab.subjects.example.truth import Truth
from normlab.subjects.op import Op, Source

MOST_SAVED_BYTES = 2**28
_GIVEN = """def given(whole=False):
    torch.manual_seed({seed})
    arguments = as_arguments(listed_examples({example}, torch.device(device))[{item}])
    return arguments if whole else tree_leaves(arguments)"""
_REMAKING = """def load(name):
    leaves = given()
    t = {{key: leaves[at].detach().to(dtype).to(device) for key, (at, dtype) in {places}.items()}}
    t |= {{key: torch.randn(shape).to(device, dtype) for key, (shape, dtype) in {upstream}.items()}}
    plain = partial(call, run=reference)
    return t if name.startswith("inputs") else Step(plain, *roles, t).forward().backward().results"""


@dataclass(frozen=True)
class _Code:
    text: str

    def __repr__(self) -> str:
        return self.text


def _literal(leaf: Any) -> str | None:
    if type(leaf) is float and not math.isfinite(leaf):
        return f'float("{leaf}")'
    if isinstance(leaf, torch.device):
        return "torch.device(device)"
    return repr(leaf) if type(leaf) in (int, float, bool, str, type(None), torch.dtype) else None


def _arguments(op: Op, example: Example) -> tuple[str, bool]:
    """And whether they take anything from the example itself."""

    def written(at: int, slot: str | None, leaf: Any) -> str:
        if slot:
            return f"t[{slot!r}]" + ".cpu()" * (op.operands[slot].device.type != op.device)
        return _literal(leaf) or f"given()[{at}]"

    leaves = [written(at, *pair) for at, pair in enumerate(zip(example.slots, example.leaves, strict=True))]
    args, kwargs = tree_unflatten(list(map(_Code, leaves)), example.structure)
    containers = tree_flatten((args, kwargs), is_leaf=lambda node: type(node) not in (tuple, list, dict))[0]
    if not all(isinstance(each, _Code) for each in containers):  # such as a named tuple, which has no literal
        filled = f"tree_unflatten([{', '.join(leaves)}], tree_structure(given(whole=True)))"
        return f"*(both := {filled})[0], **both[1]", True
    words = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return ", ".join(words), any(each.startswith("given") for each in leaves)


def _naming(truth: Truth) -> tuple[str, list[Any]]:
    """The expression that names the parts of `result`, and what it needs."""
    names = list(truth.output_names.values())
    is_simple = all(
        isinstance(part, torch.Tensor) and part.ndim and part._base is None for part in truth.parts.values()
    )
    if is_simple and list(truth.parts) == [""]:
        return f"{{{names[0]!r}: result}}", []
    if is_simple and list(truth.parts) == [f"[{at}]" for at in range(len(names))]:
        return f"dict(zip({names}, filter(torch.is_tensor, result)))", []
    helpers = [results.result_parts, results.result_tensors, results.named_results]
    return (f"named_results(result, {truth.output_names})", helpers) if names else ("{}", [])


def _remaking(op: Op, subject: Subject, example: Example) -> str:
    size = sum(each.untyped_storage().nbytes() for each in op.given().values())
    if size <= MOST_SAVED_BYTES or subject.state or op.case.input.words() not in ([], ["item 1"]):
        return ""
    places = {name: (example.slots.index(name), each.dtype) for name, each in op.operands.items()}
    upstream = {name: (tuple(each.shape), each.dtype) for name, each in op.upstream.items()}
    return _REMAKING.format(places=places, upstream=upstream)


def source(op: Op, subject: Subject, example: Example, truth: Truth, sizes: dict[str, int]) -> Source:
    """`sizes` are those that the example is called with."""
    (given, uses_example), (naming, helpers) = _arguments(op, example), _naming(truth)
    call = [f"result = run({given})"]
    if subject.state:
        call, helpers = (
            [f"with holding(target, {subject.target_paths}, t):", f"    {call[0]}"],
            [*helpers, state.holding],
        )
    call.append(f"return {naming}" + "".join(f" | {{{name!r}: t[{name!r}]}}" for name in op.written))
    made = "target.apply" if inspect.isclass(subject.target) else "target"
    setup = ["target = target()"] * subject.is_instantiated + [f"function = {made}"]
    remaking = _remaking(op, subject, example)
    if uses_example or remaking:
        named = f"partial(example, **{sizes})" if sizes else "example"
        setup.append(_GIVEN.format(seed=op.case.seed, example=named, item=(op.case.input.item or 1) - 1))
        helpers += [arguments.listed_examples, arguments.as_arguments]
    needs = ("example", "reference") if remaking else ("example",) * uses_example
    return Source(call, setup, helpers, remaking, needs)
