"""What every op provides. Calling, measuring and the general detectors know nothing else about one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from normlab.core.cases import Case
from normlab.core.measurement import Comparison, Reason
from normlab.core.profile import Profile, ScriptParts

Tensors = dict[str, torch.Tensor]
Arguments = tuple[list[Any], dict[str, Any]]


class Malformed(Exception):
    """The target's result does not have the form that the op asks for."""

    def __init__(self, message: str, reason: Reason = Reason.MALFORMED) -> None:
        super().__init__(message)
        self.reason = reason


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
    def earlier(self) -> list["Op"]:
        """The calls that go through the same function before this one."""

    @abstractmethod
    def profile(self) -> Profile: ...

    @abstractmethod
    def script_parts(self) -> ScriptParts: ...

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
