"""Makes the Op that a case describes, from the user's code."""

from typing import Any

import torch

from normlab.core import blame
from normlab.core.cases import Case, LigerCall, Recipe, Usage
from normlab.core.errors import NotApplicable, UsageError
from normlab.core.finding import listed
from normlab.hooks import compiler
from normlab.hooks.launches import recording
from normlab.params import surroundings
from normlab.subjects import liger
from normlab.subjects.errors import error_text, raise_if_host
from normlab.subjects.example.arguments import Call
from normlab.subjects.example.op import ExampleOp
from normlab.subjects.example.subject import Subject
from normlab.subjects.norm.binding import bind
from normlab.subjects.norm.op import NormOp
from normlab.subjects.op import KernelOp
from normlab.worker import memory
from normlab.worker.loading import load, skip_ligers_search_for_devices, use_liger
from normlab.worker.models import Models


class OpBuilder:
    def __init__(self, device: str) -> None:
        self.device = device
        self.liger_folders: dict[str, str | None] = {}
        self._last_subject: dict[tuple[Any, ...], Subject] = {}
        self.models = Models(self._load_or_refuse, device)
        self._altered_by = ""

    @property
    def altered_by(self) -> str:
        return self.models.altered_by or self._altered_by

    def adopt(self, case: Case) -> None:
        """The patches and settings that a live object was given in."""
        around = case.programs[0]
        if around and not self._altered_by:
            self._altered_by = around
            self.models.adopted = surroundings.Patches.applying(load(around, case.op, None))
            compiler.configure()
            surroundings.hold_back_defaults()

    def load(self, source: str, case: Case) -> Any:
        torch.manual_seed(0)  # a file may draw an example, or a module's weights, as it is imported
        is_target = source == case.target
        # A library's import may rely on what a patch has since replaced.
        with self.models.adopted.lifted(), surroundings.users_defaults():
            loaded = load(
                source, case.op, self.liger_folders.get(source), case.fresh and is_target, is_target
            )
        if surroundings.hold_back_defaults():
            self.models.altered_by = case.programs[1]
        return loaded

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

    def _subject_in_model(self, case: Case) -> Subject:
        """One module with its real inputs. Unless a reference is named, it is its own, in float64."""
        of_model = case.but(usage=Usage(), input=Recipe())
        built, path = self.models.built(of_model), case.part or ""
        module, arguments, plain = built.function, built.arguments, built.reference or built
        reference = (
            plain.holdings.modules[self.models.counterpart(of_model, path)] if path else plain.function
        )
        if path:
            module, arguments = (
                built.holdings.modules[path],
                self.models.calls(of_model, (path,))[1][path]["arguments"],
            )
        built.holdings.reset()
        if case.reference not in (case.target, case.baseline):
            reference = self._load_or_refuse("reference", case.reference or "", case)
        return Subject(module, reference, Call(*arguments), case.seed, self.device)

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
            # Over NaN, so that an empty buffer can't hold the answer by luck.
            with memory.holding("nan", self.device), surroundings.users_defaults():
                self._last_subject = {key: Subject(code[0], code[1], code[2], case.seed, self.device)}
        return self._last_subject[key]

    def norm(self, case: Case) -> NormOp:
        if case.reference:
            raise UsageError("only a norm can be trained or timed")
        return NormOp(bind(self.load(case.target, case), case, self.device), case, self.device)

    def op(self, case: Case) -> KernelOp:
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
