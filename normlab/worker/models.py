"""Builds a user's model once, and from it the Op that a case describes."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from normlab.core.cases import NO_DROPOUT, SECOND_SHAPE, Case, Usage
from normlab.core.errors import NotApplicable, UsageError
from normlab.hooks.launches import recording
from normlab.judging.tensors import torch_dtype
from normlab.params import surroundings
from normlab.params.surroundings import Patches
from normlab.subjects.callables import refuse_uncallable, signature_of
from normlab.subjects.errors import error_text, raise_if_host
from normlab.subjects.example.arguments import checked_examples, refuse_misfit
from normlab.subjects.model.holdings import Holdings
from normlab.subjects.model.op import ModelOp
from normlab.subjects.model.parts import call_module, counterpart, in_the_dtypes_of, part_of, recorded_calls
from normlab.subjects.model.program import Program
from normlab.subjects.nested import find_tensors
from normlab.subjects.op import Arguments
from normlab.worker import memory

KEPT_OPS = 2
_ADVICE = "give a model and an example, or a function of the device that returns (model, example)"


@dataclass
class Built:
    function: Any
    arguments: Arguments
    holdings: Holdings
    reference: "Built | None" = None
    is_cast: bool = False  # to the model's dtypes
    patches: Patches = field(default_factory=Patches)  # that its reference runs without


@contextmanager
def _in_eager(role: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, NotApplicable):
        raise
    except Exception as error:
        raise_if_host(error)
        raise NotApplicable(f"the {role} does not run in eager: {error_text(error)}") from None


def _is_a_factory(value: Any) -> bool:
    return callable(value) and not isinstance(value, nn.Module) and not inspect.isclass(value)


def _from_factory(factory: Any, device: str, may_lack_example: bool) -> tuple[Any, Any]:
    made = factory(torch.device(device))
    if may_lack_example and callable(made):
        return made, None
    if not isinstance(made, tuple | list) or len(made) != 2:
        raise UsageError(f"the function returns a {type(made).__name__}; {_ADVICE}")
    return made[0], made[1]


def only_example(example: Any, device: str) -> Arguments:
    first, *others = checked_examples(example, device)
    if others:
        raise UsageError("an audit takes one example; put the arguments of one call in a tuple")
    return first


def _refuse_unfit(model: Any, arguments: Arguments, role: str) -> None:
    if inspect.isclass(model):
        raise UsageError(f"{model.__name__} is a class; give a model that is made from it")
    refuse_uncallable(model, role)
    refuse_misfit(signature_of(model), arguments, role)
    owned = list(model.parameters()) if isinstance(model, nn.Module) else []
    if any(tensor.is_meta for tensor in [*owned, *find_tensors(arguments).values()]):
        raise UsageError(f"the {role} or its example holds a tensor on the meta device")
    if any(map(nn.parameter.is_lazy, owned)):
        with _in_eager(role), torch.compiler.set_stance("force_eager"):
            model(*arguments[0], **arguments[1])


def program_of(function: Any, arguments: Arguments, holdings: Holdings, case: Case) -> Program:
    sizes = [(int(name.split()[-1]), size) for name, size in case.input.sizes]
    autocast = torch_dtype(case.autocast_dtype) if case.usage.autocast else None
    settings = case.seed, case.with_gradients, autocast, case.usage.eval_mode, case.steadied != NO_DROPOUT
    return Program(function, arguments, holdings, *settings, sizes)


def _launches_kernels(built: Built, case: Case) -> bool:
    """A patch to a class reaches a model that was built before it, which is then no plain reference."""
    program = program_of(built.function, built.arguments, built.holdings, case.but(sizes=()))
    with _in_eager("reference"), torch.compiler.set_stance("force_eager"), recording() as launches:
        program.explore()
    return bool(launches.names)


class Models:
    """`load` gives the user's code, from its role, its source and the case."""

    def __init__(self, load: Callable[[str, str, Case], Any], device: str) -> None:
        self._load, self._device = load, device
        self.altered_by = ""
        self.adopted = Patches()  # from the caller's process
        self._built: dict[tuple[Any, ...], Built] = {}
        self._ops: OrderedDict[Case, ModelOp] = OrderedDict()

    def _made(self, role: str, source: str, case: Case) -> tuple[Any, Any]:
        """The model, and any example that came with it."""
        model, example = self._load(role, source, case), None
        torch.manual_seed(case.seed)
        if not case.example and _is_a_factory(model):
            with _in_eager(role), surroundings.users_defaults():
                model, example = _from_factory(model, self._device, role != "model")
        elif not case.example and role == "model":
            raise UsageError(f"there is no example; {_ADVICE}")
        return model, example

    def _build(self, case: Case) -> Built:
        """The reference comes first, so that the model's patches can't reach it."""
        at_first = surroundings.changes()
        plain = self._made("reference", case.baseline, case)[0] if case.baseline else None
        before = surroundings.as_they_are() if case.baseline else {}
        try:
            model, example = self._made("model", case.target, case)
            if case.example:
                example = self._load("example", case.example, case)
                torch.manual_seed(case.seed)
        finally:
            is_altered = surroundings.hold_back_defaults() or surroundings.changes() != at_first
            self.altered_by = case.programs[1] if is_altered else self.altered_by
        with _in_eager("model"), surroundings.users_defaults():
            arguments = only_example(example, self._device)
        _refuse_unfit(model, arguments, "model")
        built = Built(model, arguments, Holdings(model))
        if not built.holdings.tensors and not find_tensors(arguments):
            raise UsageError("the model and its example hold no tensor")
        if case.baseline:
            _refuse_unfit(plain, arguments, "reference")
            cast = in_the_dtypes_of(built.holdings, plain)
            built.reference = Built(cast, arguments, Holdings(cast), is_cast=cast is not plain)
            built.patches = Patches(surroundings.changed_since(before), before)
            if self.adopted.changes and _launches_kernels(built.reference, case):
                built.patches = Patches(
                    [*built.patches.changes, *self.adopted.changes], before | self.adopted.before
                )
        return built

    def built(self, case: Case) -> Built:
        key = case.target, case.example, case.baseline, case.seed
        if key not in self._built:
            self._built, self._ops = {}, OrderedDict()  # frees the last one first
            self._built[key] = self._build(case)
        return self._built[key]

    def put_back(self) -> None:
        """A loaded object serves later jobs too, which must not find it nudged or trained."""
        for built in self._built.values():
            for each in filter(None, (built, built.reference)):
                each.holdings.reset()
            torch.cuda.empty_cache()  # other workers share the GPU

    @contextmanager
    def eagerly(self, case: Case, device: str, is_reference: bool = False) -> Iterator[None]:
        built = self.built(case)
        with ExitStack() as stack:
            if is_reference:
                stack.enter_context(built.patches.lifted())
            if case.steadied:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(memory.holding("poison", device))
            stack.enter_context(surroundings.users_defaults())
            yield

    def programs(self, case: Case) -> tuple[Program, Program]:
        """The whole model, and what it is judged against."""
        built = self.built(case)
        own = program_of(built.function, built.arguments, built.holdings, case)
        plain = built.reference
        return own, program_of(plain.function, plain.arguments, plain.holdings, case) if plain else own

    def _op_of(self, case: Case, program: Program, reference: Program) -> ModelOp:
        around = partial(self.eagerly, case, program.device)
        with _in_eager("model" if reference is program else "model or its reference"):
            return ModelOp(case, program, around, reference, partial(around, is_reference=True))

    def calls(self, case: Case, paths: tuple[str, ...]) -> tuple[Program, dict[str, dict[str, Any]]]:
        whole = self.programs(case)[0]
        with self.eagerly(case, whole.device), _in_eager("model"):
            whole.start_backward_from(whole.explore())
            return whole, recorded_calls(whole, paths)

    def counterpart(self, case: Case, path: str) -> str:
        plain = self.built(case).reference
        found = counterpart(path, plain.holdings) if plain else path
        if found is None:
            raise NotApplicable("the reference has no such module")
        return found

    def part(self, case: Case, whole: Program, call: dict[str, Any]) -> ModelOp:
        assert case.part
        in_fp32 = bool(case.usage.parameter_dtype)
        own = other = part_of(whole, case.part, call, in_fp32)
        if any(each.isnan().any() for each in own.given.values() if each.element_size() > 1):
            raise NotApplicable("its input is NaN already")
        if case.baseline:
            other = part_of(self.programs(case)[1], self.counterpart(case, case.part), call, in_fp32)
        op = self._op_of(case, own, other)
        op.compiler = call["compiler"]
        return op

    def _new_op(self, case: Case) -> ModelOp:
        if case.part:
            whole, calls = self.calls(case, (case.part,))
            return self.part(case, whole, calls[case.part])
        op = self._op_of(case, *self.programs(case))
        if case.input.sizes:  # a size of 1 is never dynamic
            sizes = zip(case.input.sizes, op.program.sizes, strict=True)
            first = case.but(
                sizes=tuple((name, old if old > 1 else new + 1) for (name, new), (_, old, _) in sizes)
            )
            op.first_shape = self._op_of(
                first.but(sequence=SECOND_SHAPE, autocast=False), *self.programs(first)
            )
        return op

    def op(self, case: Case) -> ModelOp:
        """One truth serves every way of compiling."""
        self.built(case)
        usage = Usage(
            no_grad=case.usage.no_grad, autocast=case.usage.autocast, eval_mode=case.usage.eval_mode
        )
        key = case.in_eager().but(usage=usage, parameter_dtype=case.usage.parameter_dtype)
        if key not in self._ops:
            while len(self._ops) >= KEPT_OPS:
                self._ops.popitem(last=False)
            self._ops[key] = self._new_op(key)
        self._ops.move_to_end(key)
        op = self._ops[key]
        op.take_on(case, op.compiler(call_module) if op.compiler and case.usage.own_compile else None)
        return op
