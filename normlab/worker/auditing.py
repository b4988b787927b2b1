"""Describes a model for the caller's side, and measures it or its modules."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from normlab.core.cases import Case
from normlab.core.cures import putting_back
from normlab.core.errors import NotApplicable
from normlab.core.evidence import Evidence
from normlab.core.measurement import Measurement, Reason
from normlab.core.privacy import public_path
from normlab.core.profile import Habits, ModuleCall, Outline
from normlab.hooks import compiler, modules
from normlab.hooks.launches import recording
from normlab.judging.tensors import dtype_name
from normlab.params import surroundings
from normlab.params.recipes import compile_arguments
from normlab.subjects.errors import raise_if_host
from normlab.subjects.model.op import ModelOp
from normlab.subjects.model.parts import call_module, compiler_in_force
from normlab.subjects.model.program import Program
from normlab.worker import measuring
from normlab.worker.failures import failure
from normlab.worker.models import Models

COPIES = 9  # of the weights that one worker holds at its peak, in their own dtype


def _location(function: Any) -> str | None:
    function = getattr(function, "_orig_mod", function)
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    return f"{public_path(code.co_filename)}:{code.co_firstlineno}" if code else None


class _Followed:
    """One eager step: which modules run, what each launches, and which the model compiles itself."""

    def __init__(self, program: Program) -> None:
        self.tracker = tracker = modules.CallTracker()
        self.launches: list[tuple[str, str]] = []
        self.compiled: dict[str, Any] = {}  # the modules that run within a compiled call
        self.compiling: dict[str, Any] = {}  # those that make one

        def note(path: str, *_: Any) -> None:
            self.compiled |= {path: context} if (context := compiler_in_force()) else {}

        def follow(hooks: ExitStack) -> None:
            tracker.follow(program.holdings.modules, hooks)
            for path, module in program.holdings.modules.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(note, path)))

        with (
            modules.noting_compiled_calls(
                lambda context: self.compiling.setdefault(tracker.current, context)
            ),
            recording(lambda kernel: self.launches.append((kernel, tracker.current))),
        ):
            program.step_with_hooks(follow)


def _own_settings(contexts: list[Any]) -> tuple[str, ...]:
    options = {name for each in contexts for name in compile_arguments(each).get("options", {})}
    places = [("torch._inductor.config", name) for name in sorted(options)]
    places += [(each.module, each.path) for each in surroundings.changes() if ".config" in each.module]
    return tuple(
        putting_back(*place, compiler.default_of(*place)) for place in places if compiler.is_the_users(*place)
    )


def outline(models: Models, case: Case) -> Outline:
    op = models.op(case)
    program = op.program
    with models.eagerly(case, op.device):
        step = _Followed(program)
        random_state = torch.cuda.get_rng_state if op.device == "cuda" else torch.get_rng_state
        after = random_state()
        torch.manual_seed(case.seed % 2**32)
        is_random = not torch.equal(after, random_state())
    with models.eagerly(case, op.device, is_reference=True):
        plain = _Followed(op.reference) if case.baseline else step
    calls = {"": ModuleCall("", "", None, _location(program.function))}
    for path, caller in step.tracker.callers.items():
        module = program.holdings.modules[path]
        calls[path] = ModuleCall(path, type(module).__name__, caller, _location(module))
    largest = max(program.given.values(), key=torch.Tensor.numel, default=torch.zeros(()))
    root, contexts = program.holdings.modules.get(""), list(step.compiling.values())
    backends = [compile_arguments(each).get("backend", "inductor") for each in contexts]
    is_called = root is getattr(program.function, "_orig_mod", program.function)
    is_compiled = "" in step.compiled or (bool(contexts) and not program.holdings.modules)
    weights = op.other_weights() if case.baseline else {}
    other = tuple(name for name, differs in weights.items() if differs)
    return Outline(
        modules=calls,
        launches=tuple(step.launches),
        shape=tuple(largest.shape) or (1,),
        dtype=dtype_name(op.dtype) or "other",
        device=op.device,
        call=f"{type(root).__name__ if is_called else 'the model'}"
        f"({', '.join(name.removeprefix('input.') for name in program.given)})",
        is_random=is_random,
        attends=op.survey.attends,
        is_coarse=op.dtype.itemsize == 2 or bool(op.products) or op.survey.chooses,
        is_a_whole_step=program.is_a_whole_step,
        is_parallel=any(
            isinstance(each, torch.nn.parallel.DistributedDataParallel)
            for each in program.holdings.modules.values()
        ),
        compiles_modules=is_compiled or bool(step.compiled),
        compiled_by_itself=tuple(dict.fromkeys([*step.compiled, *step.compiling])),
        backend=next((getattr(each, "__name__", str(each)) for each in backends), "inductor"),
        own_settings=_own_settings(contexts),
        reference_kernels=tuple(dict.fromkeys(kernel for kernel, _ in plain.launches))
        if case.baseline
        else (),
        lifted=tuple(each.path for each in models.built(case).patches.liftable),
        other_weights=other if 3 * len(other) > len(weights) + 1 else (),
        bytes_needed=COPIES * sum(each.nbytes for each in program.holdings.tensors.values())
        + 5 * op.survey.most_alive,
    )


def _another(size: int) -> int:
    """A long one keeps its alignment, on which the compiler guards, so that one graph serves both."""
    return size - 16 if size > 32 else size - 1 if size > 2 else size + 1


def second_shape(models: Models, case: Case) -> Case | None:
    """Another batch size and, for sequences, another length, as far as the model takes them."""
    largest = max(models.programs(case)[0].given.values(), key=torch.Tensor.numel, default=torch.zeros(()))
    has_length = largest.ndim == 3 or (largest.ndim > 1 and not largest.is_floating_point())
    sizes = [(f"dimension {at}", _another(size)) for at, size in enumerate(largest.shape)]
    sizes = sizes[: 1 + has_length]
    for chosen in dict.fromkeys([tuple(sizes), *((each,) for each in sizes)]) if sizes else ():
        program = models.programs(case.but(sizes=chosen))[0]
        with suppress(NotApplicable), models.eagerly(case, program.device):
            try:
                program.explore()
            except Exception as error:
                raise_if_host(error)
                continue
            shape = max(program.given.values(), key=torch.Tensor.numel).shape
            return case.but(sizes=chosen, shape=tuple(shape))
    return None


@contextmanager
def _settings(case: Case, device: str, many_modules: bool = False) -> Iterator[None]:
    is_eager = case.mode == "eager"
    with (
        torch.compiler.set_stance("force_eager")
        if is_eager
        else modules.settings_for_models(device, many_modules)
    ):
        yield


def _measured(op: ModelOp, case: Case, compiled: Any = None) -> Measurement:
    measurement = measuring.measure(op, Habits(has_backward=bool(op.upstream_names) or None), compiled)[0]
    unlike = op.other_numbers() if case.baseline and case.part else ()
    if case.baseline and measurement.faulty:
        unlike += tuple((name, "", "") for name, differs in op.other_weights().items() if differs)
    evidence = replace(
        measurement.evidence,
        unlike=unlike,
        unsteady={name: tuple(rows.flatten().nonzero()[:, 0].tolist()) for name, rows in op.unsteady.items()},
    )
    return replace(measurement, case=case, evidence=evidence)


def measure(models: Models, case: Case) -> Measurement:
    op = models.op(case)
    with _settings(case, op.device):
        return _measured(op, case)


def measure_parts(
    models: Models, case: Case, paths: tuple[str, ...], with_figures: bool
) -> list[Measurement]:
    """Through one compiled function, so that identical modules compile once. They carry little evidence."""
    whole, calls = models.calls(case, paths)
    measurements, by_itself = [], cache(lambda context: context(call_module) if context else call_module)
    with ExitStack() as stack:
        stack.enter_context(_settings(case, whole.device, many_modules=True))
        stack.enter_context(compiler.with_caches_of_its_own())  # layers that differ in an index share a graph
        static = {} if case.mode in ("eager", "dynamic") else {"dynamic": False}
        call, seen = stack.enter_context(
            compiler.compiling(call_module, case.mode, case.usage.own_compile, **static)
        )
        for part in (case.but(part=path) for path in paths if path in calls):
            try:
                op = models.part(part, whole, calls.pop(part.part or ""))
                op.take_on(part, by_itself(op.compiler) if case.usage.own_compile else call)
                op.is_lazy = not with_figures
                measurement = _measured(op, part, seen)
                measurement = replace(measurement, evidence=Evidence(unlike=measurement.evidence.unlike))
                op.program.holdings.reset()
            except NotApplicable as error:
                measurement = Measurement.without_result(part, "skipped", str(error), Reason.NOT_APPLICABLE)
            except Exception as error:
                measurement = Measurement(part, {case.output: failure(error)})
            measurements.append(measurement)
    return measurements
