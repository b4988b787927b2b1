"""A unit's eager results, and how far rounding alone moves each of them.

All of it is measured before anything is compiled, so no compiled run can widen its own limits.
"""

from statistics import median

import torch

from normlab.core.errors import HostError
from normlab.core.host import host_memory_bytes
from normlab.core.measurement import Role
from normlab.hooks.launches import recording
from normlab.judging.noise import Noise
from normlab.judging.tensors import coarsest, count_poisoned, dtype_name, is_whole, same_bits
from normlab.subjects.errors import error_text, raise_if_host
from normlab.subjects.model.unit import StepResults, Unit
from normlab.subjects.op import Tensors
from normlab.worker import memory

NUDGES = 8
AGREES_WITHIN = 3.0  # times the effect of a nudge. Beyond it, the wider copy computes something else
LONG_SUM_ERROR = 1e-3  # of a gradient's size. GPT-2's sums over its vocabulary cost about 1e-4 in fp32
WIDE_COPIES = 4  # the parameters, their gradients, and room for the activations


class Baseline:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.gaps: list[str] = []
        with memory.holding("nan", unit.device):
            over_nan = unit.step()
        with recording() as self.launches, memory.holding("poison", unit.device):
            eager = unit.step(between_passes=self.launches.begin_backward)
        changed = self._changed_by_forward(eager)
        self.overwritten = eager.overwritten
        self.roles = dict.fromkeys(eager.outputs, Role.OUTPUT) | dict.fromkeys(changed, Role.WRITTEN)
        self.roles |= dict.fromkeys(eager.gradients, Role.GRADIENT)
        self.eager = self.judged(eager)
        self.unwritten = {
            name: count_poisoned(self.eager[name], [tensor]) for name, tensor in self.judged(over_nan).items()
        }
        del over_nan
        self.noise = self._noise(self.eager)
        self._nudge(0)
        self._use_wider_copy()
        for number in range(1, NUDGES):  # one may miss the tie that a compiled run crosses
            self._nudge(number)

    def _changed_by_forward(self, results: StepResults) -> list[str]:
        before = self.unit.named_arguments(self.unit.arguments) | self.unit.buffers
        state = results.state
        return [name for name in state if name not in before or not same_bits(state[name], before[name])]

    def overwritten_in(self, results: StepResults) -> tuple[str, ...]:
        """What a step changed, besides the state that eager's forward writes, which is judged instead."""
        in_forward = [name for name in self._changed_by_forward(results) if name not in self.roles]
        return (*results.overwritten, *in_forward)

    def judged(self, results: StepResults) -> Tensors:
        every = results.state | results.outputs | results.gradients
        return {name: every[name] for name in self.roles if name in every}

    def _noise(self, true: Tensors) -> dict[str, Noise]:
        def dtype_of(tensor: torch.Tensor) -> torch.dtype:
            """A loss is kept in fp32, and so is as exact as the nudges show, not as its model's dtype."""
            own = tensor.dtype if tensor.is_floating_point() else torch.float32
            return own if tensor.numel() == 1 else coarsest(own, self.unit.coarsest_dtype)

        return {name: Noise(true[name], eager, dtype_of(eager)) for name, eager in self.eager.items()}

    def _nudge(self, number: int) -> None:
        """Runs it with each weight moved by about a rounding."""
        # In opposite pairs, so that a near tie, as in a router, is crossed by one of the two.
        pair, side = divmod(number, 2)
        size = torch.finfo(self.unit.coarsest_dtype).eps / 2 * (-1) ** side
        generator = torch.Generator(self.unit.device).manual_seed(pair)

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            if not self.unit.parameters and is_whole(tensor):  # an argument that is a mask, or labels
                return tensor
            noise = torch.randn(tensor.shape, generator=generator, device=self.unit.device).to(tensor.device)
            return torch.empty_like(tensor).copy_(tensor * (1 + size * noise))

        with memory.holding("poison", self.unit.device):
            results = self.judged(self.unit.step(nudge=moved))
        for name, tensor in results.items():
            self.noise[name].add_nudged(tensor)

    def _fits(self, wide: torch.dtype) -> bool:
        """A GPU says so itself when memory runs out, but a host kills the process."""
        needed = WIDE_COPIES * wide.itemsize * sum(tensor.numel() for tensor in self.unit.parameters.values())
        return self.unit.device == "cuda" or needed < host_memory_bytes() * 0.6

    def _wider_results(self, wide: torch.dtype) -> Tensors | str:
        """Or why there are none."""
        if not self._fits(wide):
            return "does not fit in memory"
        try:
            with memory.holding("poison", self.unit.device):
                results = self.judged(self.unit.step(wide=wide))
        except torch.OutOfMemoryError:
            return "does not fit in memory"
        except HostError:
            raise
        except Exception as error:
            raise_if_host(error)
            return f"raised {error_text(error)[:160]}"
        if any(
            name not in results or results[name].shape != eager.shape for name, eager in self.eager.items()
        ):
            return "gives results of other shapes"
        return results

    def _agrees(self, wider: Tensors) -> bool:
        apart, ratios = {}, {}
        for name, noise in self.noise.items():
            usual = max([noise.rounding, *(each.rms for each in noise.nudged)])
            if usual and noise.eager.isfinite().all():
                gap = noise.distance(noise.with_eagers_masks(wider[name]), noise.eager)
                apart[name] = float("inf") if gap.nan or gap.inf else gap.rms
                ratios[name] = apart[name] / usual
        if not ratios or median(ratios.values()) <= AGREES_WITHIN:
            return True
        # Other masks or routes would show in forward. A long fp32 sum errs the same way after every nudge.
        gradients = [name for name in apart if self.roles[name] == Role.GRADIENT]
        forward = [ratio for name, ratio in ratios.items() if name not in gradients]
        if self.unit.coarsest_dtype != torch.float32 or not forward or median(forward) > AGREES_WITHIN:
            return False
        is_near = [apart[name] <= LONG_SUM_ERROR * self.noise[name].size.rms for name in gradients]
        return 2 * sum(is_near) > len(is_near)

    def _use_wider_copy(self) -> None:
        wide = torch.float32 if self.unit.coarsest_dtype.itemsize == 2 else torch.float64
        wider = self._wider_results(wide) if self.unit.coarsest_dtype != wide else "would be no wider"
        if not isinstance(wider, str) and not self._agrees(wider):
            wider = (
                "is further from eager than rounding explains, as when dropout or a router chooses otherwise"
            )
        if isinstance(wider, str):
            self.gaps.append(
                f"Results were held to eager's alone, since a copy in {dtype_name(wide)} {wider}."
            )
            return
        nudged = {name: noise.nudged for name, noise in self.noise.items()}
        self.noise = self._noise(wider)
        for name, noise in self.noise.items():
            noise.nudged = nudged[name]
