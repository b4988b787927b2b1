"""Makes the Op that a case describes, from the user's code."""

from typing import Any

import torch

from normlab.core import blame
from normlab.core.cases import Case, LigerCall, Usage
from normlab.core.errors import NotApplicable, UsageError
from normlab.core.finding import listed
from normlab.hooks.launches import recording
from normlab.judging.tensors import torch_dtype
from normlab.subjects import liger
from normlab.subjects.errors import error_text, raise_if_host
from normlab.subjects.example.arguments import Call
from normlab.subjects.example.op import ExampleOp
from normlab.subjects.example.subject import Subject
from normlab.subjects.model.unit import Unit
from normlab.subjects.model.whole import from_factory, parts_of, whole_model
from normlab.subjects.norm.binding import bind
from normlab.subjects.norm.op import NormOp
from normlab.subjects.op import Op
from normlab.worker import memory
from normlab.worker.baseline import Baseline
from normlab.worker.loading import load, skip_ligers_search_for_devices, use_liger


class OpBuilder:
    def __init__(self, device: str) -> None:
        self.device = device
        self.liger_folders: dict[str, str | None] = {}
        self._last_subject: dict[tuple[Any, ...], Subject] = {}
        self._last_model: dict[tuple[Any, ...], Unit] = {}
        self._baselines: dict[str | None, Baseline] = {}  # of that model, and of the latest of its parts

    def load(self, source: str, case: Case) -> Any:
        torch.manual_seed(0)  # a file may draw an example, or a module's weights, as it is imported
        is_target = source == case.target
        return load(source, case.op, self.liger_folders.get(source), case.fresh and is_target, is_target)

    def _load_or_refuse(self, role: str, source: str, case: Case) -> Any:
        try:
            with blame.running(role if role in ("reference", "example") else ""):
                return self.load(source, case)
        except UsageError:
            raise
        except Exception as error:
            raise_if_host(error)
            if case.fresh:  # a file that defines a torch.library.Library runs only once in a process
                raise NotApplicable(f"the {role} cannot be imported again: {error_text(error)}") from None
            raise UsageError(f"the {role} cannot be imported: {error_text(error)}") from None

    def _made_model(self, case: Case) -> Unit:
        model = self._load_or_refuse("model", case.target, case)
        example = self._load_or_refuse("example", case.example, case) if case.example else None
        autocast = torch_dtype(case.autocast_dtype) if case.usage.autocast else None
        settings = Unit(
            model, ([], {}), {}, self.device, case.seed, autocast, case.backward, steadied=case.steadied
        )
        torch.manual_seed(case.seed)
        try:
            if not case.example:
                model, example = from_factory(model, self.device)
            with torch.compiler.set_stance("force_eager"), memory.holding("poison", self.device):
                return whole_model(model, example, settings)
        except UsageError:
            raise
        except Exception as error:
            raise_if_host(error)
            raise UsageError(f"the model does not run in eager: {error_text(error)}") from None

    def model(self, case: Case) -> Unit:
        key = (
            case.target,
            case.example,
            case.seed,
            case.backward,
            case.steadied,
            case.usage.autocast and case.autocast_dtype,
        )
        if key not in self._last_model:
            self._last_model, self._baselines = {}, {}  # frees the last one first
            self._last_model[key] = self._made_model(case)
        return self._last_model[key]

    def _part(self, case: Case) -> Unit:
        whole = self.model(case)
        if not case.part:
            return whole
        with torch.compiler.set_stance("force_eager"), memory.holding("poison", whole.device):
            return parts_of(whole, (case.part,))[case.part]

    def baseline(self, case: Case) -> Baseline:
        self.model(case)
        if case.part not in self._baselines:
            self._baselines = {part: each for part, each in self._baselines.items() if part is None}
            unit = self._part(case)
            with torch.compiler.set_stance("force_eager"):  # the model may compile parts of itself
                self._baselines[case.part] = Baseline(unit)
        return self._baselines[case.part]

    def _subject_in_model(self, case: Case) -> Subject:
        """One module with its real inputs. Unless a reference is named, it is its own, in float64."""
        unit = self._part(case.but(usage=Usage()))
        reference = unit.function
        if case.reference and case.reference != case.target:
            reference = self._load_or_refuse("reference", case.reference, case)
        return Subject(unit.function, reference, Call(*unit.arguments), case.seed, self.device)

    def _subject_in_liger(self, case: Case, call: LigerCall) -> Subject:
        use_liger(self.liger_folders.get(case.target))
        torch.manual_seed(case.seed)
        forms = getattr(liger, call.op)(**call.keywords)
        if self.device == "cpu":
            skip_ligers_search_for_devices()
        return Subject(*forms[call.entry], case.seed, self.device)  # type: ignore[call-arg]

    def subject(self, case: Case) -> Subject:
        if case.liger_call:
            return self._subject_in_liger(case, case.liger_call)
        key = *case.sources.values(), case.seed, case.part
        if case.part is not None and key not in self._last_subject:
            self._last_subject = {key: self._subject_in_model(case)}
        if case.part is not None:
            return self._last_subject[key]
        if case.fresh or key not in self._last_subject:
            code = [self._load_or_refuse(role, source, case) for role, source in case.sources.items()]
            with memory.holding("nan", self.device):  # so that an empty buffer can't hold the answer by luck
                self._last_subject = {key: Subject(code[0], code[1], code[2], case.seed, self.device)}
        return self._last_subject[key]

    def norm(self, case: Case) -> NormOp:
        if case.reference:
            raise UsageError("only a norm can be trained or timed")
        return NormOp(bind(self.load(case.target, case), case, self.device), case, self.device)

    def op(self, case: Case) -> Op:
        if not case.reference:
            return self.norm(case)
        subject = self.subject(case)
        with recording() as launches:
            op = ExampleOp(subject, case, self.device)
        if launches.forward and (case.part is None or case.reference != case.target):
            raise UsageError(
                f"the reference launches the Triton kernel {listed(launches.forward, 1)}, which "
                "can't be held "
                "to float64; write it in plain torch"
            )
        return op
