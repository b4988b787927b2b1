"""Makes the Op that a case describes, from the user's code."""

from typing import Any

import torch

from normlab.core.cases import Case
from normlab.core.errors import UsageError
from normlab.core.finding import listed
from normlab.ops.errors import error_text, raise_if_host
from normlab.ops.example.op import ExampleOp
from normlab.ops.example.subject import Subject
from normlab.ops.norm.binding import bind
from normlab.ops.norm.op import NormOp
from normlab.ops.op import Op
from normlab.worker import memory
from normlab.worker.internals.launches import recording
from normlab.worker.loading import load


class OpBuilder:
    def __init__(self, device: str) -> None:
        self.device = device
        self.liger_folders: dict[str, str | None] = {}
        self._last_subject: dict[tuple[Any, ...], Subject] = {}

    def _load(self, source: str, case: Case) -> Any:
        torch.manual_seed(0)  # a file may draw an example, or a module's weights, as it is imported
        return load(source, case.op, self.liger_folders.get(source), case.fresh and source == case.target)

    def _load_or_refuse(self, role: str, source: str, case: Case) -> Any:
        try:
            return self._load(source, case)
        except UsageError:
            raise
        except Exception as error:
            raise_if_host(error)
            raise UsageError(f"the {role} cannot be imported: {error_text(error)}") from None

    def subject(self, case: Case) -> Subject:
        key = *case.sources.values(), case.seed
        if case.fresh or key not in self._last_subject:
            code = [self._load_or_refuse(role, source, case) for role, source in case.sources.items()]
            with memory.holding("nan", self.device):  # so that an empty buffer can't hold the answer by luck
                self._last_subject = {key: Subject(code[0], code[1], code[2], case.seed, self.device)}
        return self._last_subject[key]

    def norm(self, case: Case) -> NormOp:
        if case.reference:
            raise UsageError("only a norm can be trained or timed")
        return NormOp(bind(self._load(case.target, case), case, self.device), case, self.device)

    def op(self, case: Case) -> Op:
        if not case.reference:
            return self.norm(case)
        subject = self.subject(case)
        with recording() as launches:
            op = ExampleOp(subject, case, self.device)
        if launches.forward:
            raise UsageError(
                f"the reference launches the Triton kernel {listed(launches.forward, 1)}, which can't be held "
                "to float64; write it in plain torch"
            )
        return op
