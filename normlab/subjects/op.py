"""What every op provides. Calling, measuring and the engine know nothing else about one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from normlab.core.cases import Case
from normlab.core.measurement import Comparison, Reason
from normlab.core.profile import Profile
from normlab.subjects.operands import copies, laid_out, other_values

Tensors = dict[str, torch.Tensor]
Arguments = tuple[list[Any], dict[str, Any]]


class Malformed(Exception):
    """The target's result does not have the form that the op asks for."""

    def __init__(self, message: str, reason: Reason = Reason.MALFORMED) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class Source:
    """How a reproducer calls the op, as Python. It has `target` and `device`, and the tensors in `t`."""

    call: list[str]  # statements that call `run`, and return its results by name
    setup: list[str] = field(default_factory=list)  # statements that define `function`
    helpers: list[Any] = field(default_factory=list)  # the functions whose source those need
    remaking: str = ""  # defines `load`, for tensors that are too large to be worth saving
    needs: tuple[str, ...] = ()  # the user's code besides the target: "example" or "reference"


class Op(ABC):
    """One case of one target: its named inputs, how to call it, and what it should give."""

    case: Case
    device: str
    function: Callable[..., Any]  # what gets compiled
    gradient_names: dict[str, str]  # for each operand whose gradient is judged
    upstream_names: dict[str, str]  # for each result that receives a gradient
    parameters: tuple[str, ...]  # the operands that a model would own
    written: tuple[str, ...] = ()  # the operands that the reference writes
    returned: tuple[str, ...] = ()  # those of them that it also returns
    modules: dict[str, torch.nn.Module] = {}  # of a model, by their paths
    products: str = ""  # Reason.TF32 or Reason.FP8, where the reference itself would multiply that way

    @property
    @abstractmethod
    def operands(self) -> Tensors:
        """The inputs. A call gets copies of them."""

    @property
    @abstractmethod
    def upstream(self) -> Tensors:
        """The gradients that backward starts from, by their own names."""

    @abstractmethod
    def bound(self, tensors: Tensors) -> AbstractContextManager[Arguments]:
        """The arguments for `function`. Within the block, a module holds its share of the tensors."""

    @abstractmethod
    def outputs(self, result: Any) -> tuple[Tensors, Tensors]:
        """Names what the target returned: the tensors to judge, and any others. May raise Malformed."""

    @abstractmethod
    def compare(self, results: Tensors, products: str = "") -> dict[str, Comparison]:
        """Each result against the truth. `products` names hardware that they need be no more exact than."""

    @abstractmethod
    def truth(self) -> Tensors:
        """Every true result, whole and in float64."""

    @abstractmethod
    def earlier(self) -> Sequence["Op"]:
        """The calls that go through the same function before this one."""

    def roles(self) -> tuple[dict[str, str], dict[str, str], list[str]]:
        """What a Step takes: the names of the gradients, those of the upstream ones, and the parameters."""
        case, usage = self.case, self.case.usage
        trained = [name for name in self.gradient_names if case.backward and name not in usage.frozen]
        sources = [
            name for name in self.upstream_names if usage.through in (None, name) and not usage.no_grad
        ]
        return (
            {name: self.gradient_names[name] for name in trained},
            {name: self.upstream_names[name] for name in sources},
            list(self.parameters),
        )

    def given(self) -> Tensors:
        if not self.case.usage.infinite_gradient:
            return self.operands | self.upstream
        return self.operands | {
            name: torch.full_like(each, torch.inf) for name, each in self.upstream.items()
        }

    def inputs(self, disturbing: bool = False) -> Tensors:
        """Fresh copies, in the case's layout. A call that only disturbs the judged one gets other values."""
        tensors = copies(self.given(), other_values if disturbing else None)
        operand, _, layout = (self.case.input.layout or "").rpartition(" ")
        return tensors | ({operand: laid_out(tensors[operand], layout)} if operand in tensors else {})

    def needs(self, gradient: str) -> bool:
        """Whether it matters if this gradient does not come back."""
        return True

    def reached_by_infinity(self) -> set[str]:
        """The gradients that cannot stay finite when the upstream gradients are infinite."""
        truth = self.truth()
        return {name for name in self.gradient_names.values() if name in truth and truth[name].any()}

    def gaps(self, results: Tensors) -> list[str]:
        """What the comparison of these results leaves out."""
        return []

    def resizable(self) -> dict[str, list[int]]:
        """The dimensions of each input that a second shape would change."""
        inputs = {name: each for name, each in self.operands.items() if name not in self.parameters}
        return {name: list(range(each.ndim - 1)) for name, each in inputs.items()}

    def as_called(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What a step calls, once `function` is compiled."""
        return function


class KernelOp(Op):
    """One that `check` can vary, and write out."""

    @abstractmethod
    def earlier(self) -> Sequence["KernelOp"]: ...

    @abstractmethod
    def profile(self) -> Profile: ...

    @abstractmethod
    def source(self) -> Source: ...

    @abstractmethod
    def limits(self) -> dict[str, float]:
        """The RMS error that each result may have. It depends on the input alone."""
