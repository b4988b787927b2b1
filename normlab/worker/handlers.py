"""Does each job, inside the worker."""

import os
import platform
import shutil
from collections import OrderedDict
from functools import singledispatchmethod
from typing import Any

import torch
import triton

from normlab.core.cases import MODEL, Case, LigerCall
from normlab.core.errors import NotApplicable, UsageError
from normlab.core.host import host_memory_bytes, processor
from normlab.core.measurement import Measurement, Reason
from normlab.core.profile import Glimpse, Layer, Outline, Profile, ScriptParts
from normlab.core.tracing import Event
from normlab.core.variety import Space
from normlab.emulation import driver
from normlab.hooks import analysis, compiler
from normlab.judging.tensors import pieces, spacing
from normlab.params.surroundings import users_defaults
from normlab.subjects import liger
from normlab.subjects.callables import as_function
from normlab.subjects.norm.input_files import describe_layers
from normlab.subjects.norm.variant import Variant
from normlab.subjects.norm.varied import closest_variant
from normlab.subjects.op import Op, Tensors
from normlab.worker import auditing, benchmark, jobs, locating, measuring, scripting, training
from normlab.worker.building import OpBuilder
from normlab.worker.failures import failure
from normlab.worker.glimpsing import glimpse

KEPT_ELEMENTS = 2**23  # over all the cases whose tensors are kept for a closer look
REHEARSED_SIZE = 64


def _array(tensor: torch.Tensor) -> jobs.Array:
    values = tensor.detach().double() if tensor.is_floating_point() else tensor
    return jobs.Array(values.cpu().numpy(), str(tensor.dtype).removeprefix("torch."))


class Handlers:
    def __init__(self) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        if self.device == "cpu":
            driver.enable()
        compiler.configure()
        self.builder = OpBuilder(self.device)
        self._kept: OrderedDict[Case, tuple[Op, Tensors]] = OrderedDict()

    def is_spoiled(self) -> bool:
        """After an illegal access, every later CUDA call in this process fails."""
        try:
            if self.device == "cuda":
                torch.cuda.synchronize()
        except RuntimeError:
            return True
        return False

    def _run(self, job: jobs.Measure) -> tuple[Measurement, Op, Tensors]:
        op = self.builder.op(job.case)
        measurement, results = measuring.measure(op, job.habits)
        self._kept[job.case] = op, results
        while sum(kept.elements for kept in self._kept) > KEPT_ELEMENTS:
            self._kept.popitem(last=False)
        return measurement, op, results

    def _results(self, job: jobs.Measure) -> tuple[Op, Tensors]:
        return self._kept.get(job.case) or self._run(job)[1:]

    @singledispatchmethod
    def handle(self, job: jobs.Job[Any]) -> Any:
        raise NotImplementedError(type(job).__name__)

    @handle.register
    def _environment(self, job: jobs.Environment) -> dict[str, Any]:
        on_gpu = self.device == "cuda"
        return {
            "device": torch.cuda.get_device_name() if on_gpu else "cpu",
            "processor": processor(),
            "memory_bytes": torch.cuda.mem_get_info()[1] if on_gpu else host_memory_bytes(),
            "kernels": "native" if on_gpu else "interpreted",
            "torch": str(torch.__version__),
            "triton": triton.__version__,
            "cuda": torch.version.cuda,
            "python": platform.python_version(),
            "fallback": analysis.installed_fallback(),
            "can_compile": on_gpu or shutil.which(os.environ.get("CXX", "g++")) is not None,
        }

    @handle.register
    def _measure(self, job: jobs.Measure) -> Measurement:
        try:
            if job.case.op == MODEL:
                return auditing.measure(self.builder.models, job.case)
            return self._run(job)[0]
        except NotApplicable as error:
            return Measurement.without_result(job.case, "skipped", str(error), Reason.NOT_APPLICABLE)
        except UsageError:
            raise
        except Exception as error:
            return Measurement(job.case, {job.case.output: failure(error)})

    @handle.register
    def _describe(self, job: jobs.Describe) -> Profile:
        return self.builder.op(job.case).profile()

    @handle.register
    def _describe_model(self, job: jobs.DescribeModel) -> Outline:
        return auditing.outline(self.builder.models, job.case)

    @handle.register
    def _resize(self, job: jobs.Resize) -> Case | None:
        return auditing.second_shape(self.builder.models, job.case)

    @handle.register
    def _measure_parts(self, job: jobs.MeasureParts) -> list[Measurement]:
        return auditing.measure_parts(self.builder.models, job.case, job.paths, job.with_figures)

    @handle.register
    def _take_glimpse(self, job: jobs.TakeGlimpse) -> Glimpse:
        if job.case.op != MODEL:
            subject = self.builder.subject(job.case)
            example = subject.examples[0]
            if any(each.device.type != self.device for each in (example.tensors | subject.state).values()):
                raise NotApplicable("its example is on the CPU, and was moved")
            with users_defaults():
                return glimpse(as_function(subject.target), example.arguments(example.tensors), job.case)
        built = self.builder.models.built(job.case)
        built = built.reference if built.reference and job.role == "reference" else built
        if built.is_cast:
            raise NotApplicable("it was cast to the model's dtypes")
        built.holdings.reset()
        with users_defaults():
            return glimpse(built.function, built.arguments, job.case, built.holdings)

    @handle.register
    def _import_target(self, job: jobs.ImportTarget) -> None:
        self.builder.load(job.case.baseline or job.case.target, job.case)  # a baseline must come first

    @handle.register
    def _rehearse(self, job: jobs.Rehearse) -> None:
        sizes = self.builder.subject(job.case).variations(job.case).space().sizes
        smaller = tuple((name, REHEARSED_SIZE) for name, size in sizes.items() if size > REHEARSED_SIZE)
        self.builder.op(job.case.but(sizes=smaller)).limits()

    @handle.register
    def _list_examples(self, job: jobs.ListExamples) -> list[Case]:
        return self.builder.subject(job.case).cases(job.case)

    @handle.register
    def _explore(self, job: jobs.Explore) -> Space:
        return self.builder.subject(job.case).variations(job.case).space()

    @handle.register
    def _vary(self, job: jobs.Vary) -> Case | None:
        return self.builder.subject(job.case).variations(job.case).shaped(job.case)

    @handle.register
    def _sums_more(self, job: jobs.SumsMore) -> bool:
        variations = self.builder.subject(job.case).variations(job.case)
        return variations.sums_more(job.shorter.input, job.case.input, job.factor)

    @handle.register
    def _write_script(self, job: jobs.WriteScript) -> ScriptParts:
        ops = [self.builder.op(job.case.but(seed=job.case.seed + more)) for more in range(job.seeds)]
        return scripting.script_parts(ops, job)

    @handle.register
    def _locate(self, job: jobs.Locate) -> list[Event]:
        passing = self.builder.op(job.passing) if job.passing else None
        return locating.suspects(self.builder.op(job.case), passing, job.tensors, job.seconds)

    @handle.register
    def _writers(self, job: jobs.Writers) -> Any:
        from normlab.worker import locating

        return locating.writing_programs(self.builder.op(job.case), job.tensor, job.seconds)

    @handle.register
    def _fetch_tensors(self, job: jobs.FetchTensors) -> dict[str, jobs.Array]:
        op, results = self._results(job.measure)
        inputs = {
            f"{name}_before" if name in op.written else name: each for name, each in op.operands.items()
        }
        true = {f"{name}_reference": each for name, each in op.truth().items() if name in results}
        return {name: _array(tensor) for name, tensor in (inputs | op.upstream | results | true).items()}

    @handle.register
    def _difference(self, job: jobs.Difference) -> dict[str, float]:
        first, second = (next(iter(self._results(each)[1].values())) for each in (job.first, job.second))
        largest, at, total, count = -1.0, torch.zeros(()), 0.0, 0
        for a, b in zip(pieces(first), pieces(second), strict=True):
            difference = (a.double() - b.double()).abs().nan_to_num(torch.inf, torch.inf)
            total, count = total + difference.sum().item(), count + int(difference.count_nonzero())
            if difference.max() > largest:
                largest, at = difference.max().item(), a.abs().minimum(b.abs())[difference.argmax()]
        return {
            "max_diff": largest,
            "mean_diff": total / first.numel(),
            "differing": count / first.numel(),
            "at_value": at.item(),
            "spacing": spacing(at.double(), first.dtype).item() if first.is_floating_point() else 1.0,
        }

    @handle.register
    def _fit_variant(self, job: jobs.FitVariant) -> tuple[Variant, float]:
        calls = []
        for op, results in map(self._results, job.measures):
            tensors = {name: tensor.double().cpu() for name, tensor in (op.operands | results).items()}
            calls.append((tensors, op.case.eps, op.case.op == "layer_norm"))
        return closest_variant(calls)

    @handle.register
    def _train(self, job: jobs.Train) -> list[dict[str, float]]:
        return training.loss_curve(self.builder.norm(job.case.but(unit_parameters=True)), job.steps)

    @handle.register
    def _time(self, job: jobs.Time) -> tuple[Measurement, dict[str, float]]:
        try:
            op = self.builder.norm(job.case)
            return benchmark.checked_times(op, job)
        except UsageError:
            raise
        except Exception as error:
            return Measurement(job.case, {job.case.output: failure(error)}), {}

    @handle.register
    def _list_liger_calls(self, job: jobs.ListLigerCalls) -> list[LigerCall]:
        return [
            LigerCall(op.__name__, entry, setting)
            for op, settings in liger.OPS.items()
            for setting in settings or [""]
            for entry in ("module", "function")
        ]

    @handle.register
    def _list_layers(self, job: jobs.ListLayers) -> list[Layer]:
        return describe_layers(job.file, job.layer)
