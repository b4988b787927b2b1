"""What a model should give, from its eager runs: as written, in a wider dtype, and with nudged weights."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from statistics import median
from typing import Any

import torch

from normlab.core.errors import HostError
from normlab.core.host import host_memory_bytes
from normlab.judging.estimate import Range
from normlab.judging.precision import computing_in
from normlab.judging.sizes import ordinary_size, sample
from normlab.judging.spread import Spread
from normlab.judging.tensors import as_numbers, as_rows, dtype_name, is_whole
from normlab.subjects.errors import error_text, raise_if_host
from normlab.subjects.example.survey import Survey
from normlab.subjects.model.program import Program
from normlab.subjects.op import Tensors

PAIRS = (2, 6)  # of opposite nudges: at first, and after a doubt
SHOVES = 8  # pairs of larger ones, which cross any tie that rounding could
LEAST_STEP = 1e-5  # of a row's size
MOST_UNSTEADY = 0.6  # of the rows. Beyond it, they are the usual error
AGREES_WITHIN = 3.0  # times the effect of a nudge. Beyond it, the wider copy computes something else
LONG_SUM_ERROR = 1e-3  # in fp32, which no nudge reveals. GPT-2's sums over its vocabulary cost about 1e-4
WIDE_COPIES = 4  # the parameters, their gradients, and room for the activations


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """The median leaves out masks, and the few tokens that change expert."""
    errors = (sample(first) - sample(second)).abs().nan_to_num(0.0, 0.0)
    return errors[errors > 0].median().nan_to_num(0.0).item()


class ModelTruth:
    """`around` gives the context for each run. `narrowest` is the precision that the model computes in."""

    def __init__(
        self,
        program: Program,
        survey: Survey,
        narrowest: torch.dtype,
        wide: torch.dtype,
        around: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._program, self._survey, self._narrowest, self._around = program, survey, narrowest, around
        self._wide = wide
        self.no_wider_copy = ""  # why eager is the truth, if it is
        self.unsteady: Tensors = {}  # for an output, the rows in which rounding decides a choice
        self._estimates: dict[str, Spread | Range] = {}
        self._pairs = 0
        self.as_written = self._run()
        if survey.chooses:
            self._set_unsteady_rows_aside()

    def _run(self, change: Any = None, backward: bool = True) -> Tensors:
        with self._around():
            return self._program.step(self._program.function, self._program.inputs(change), backward)

    def _nudged(self, seed: int, roundings: float, backward: bool = True) -> Tensors:
        """Weights and upstream gradients move in the model's precision, and other tensors in their own."""
        program, generators = self._program, dict[torch.device, torch.Generator]()

        def moved(name: str, tensor: torch.Tensor) -> torch.Tensor:
            is_weight = isinstance(program.holdings.tensors.get(name), torch.nn.Parameter)
            if not dtype_name(tensor.dtype) or (not is_weight and is_whole(tensor)):  # a mask, or labels
                return tensor
            is_used_so = (
                is_weight
                or name.endswith(".grad")
                or (name in program.given and not program.holdings.tensors)
            )
            size = roundings * torch.finfo(self._narrowest if is_used_so else tensor.dtype).eps / 2
            generator = generators.setdefault(tensor.device, torch.Generator(tensor.device).manual_seed(seed))
            noise = torch.empty_like(tensor).normal_(generator=generator)
            result = torch.addcmul(tensor, tensor, noise, value=size)
            return result if is_weight else torch.where(result.isfinite(), result, tensor, out=result)

        results = self._run(moved, backward)
        return {name: each for name, each in results.items() if self._has_its_form(name, each)}

    def _has_its_form(self, name: str, result: torch.Tensor) -> bool:
        return name in self.as_written and result.shape == self.as_written[name].shape

    def _steps(self, seed: int, backward: bool) -> Tensors:
        """What is left of two opposite shoves: a smooth response cancels, and a crossed tie stays."""
        roundings = 3 if self._narrowest.itemsize == 2 else 16
        up, down = (self._nudged(seed, sign * roundings, backward) for sign in (1, -1))
        steps = {}
        for name in up.keys() & down.keys():
            first, second, usual = (as_numbers(each[name]) for each in (up, down, self.as_written))
            is_exact = not usual.is_floating_point()
            steps[name] = (
                (first != usual) | (second != usual) if is_exact else (first - usual) + (second - usual)
            )
        return steps

    def _set_unsteady_rows_aside(self) -> None:
        """Such as the tokens on which a router nearly ties. They get no gradient, so they spoil none."""
        by_count: dict[int, torch.Tensor] = {}
        outputs = [
            name
            for name in self.as_written
            if not name.endswith(".grad") and name not in self._program.written
        ]
        outputs = [
            name for name in outputs if self.as_written[name].ndim > 1 and self.as_written[name].numel()
        ]
        for seed in range(SHOVES if outputs else 0):
            for name, step in self._steps(seed, backward=False).items():
                if name in outputs:
                    sizes = as_rows(step).float().nan_to_num(0.0, 0.0, 0.0).norm(dim=1)
                    if step.is_floating_point():
                        sizes = (sizes / as_rows(self.as_written[name]).float().norm(dim=1)).nan_to_num(0.0)
                        sizes = sizes > 4 * sizes.median().clamp_min(
                            max(torch.finfo(self._narrowest).eps, LEAST_STEP)
                        )
                    by_count[len(sizes)] = by_count.get(len(sizes), False) | sizes.bool()
        for name in outputs:
            shape = self.as_written[name].shape[:-1]
            if (rows := by_count.get(shape.numel())) is not None and 0 < rows.float().mean() <= MOST_UNSTEADY:
                self.unsteady[name] = rows.view(*shape, 1)
        if starts := self.unsteady.keys() & self._program.upstream.keys():
            for name in starts:
                self._program.upstream[name].masked_fill_(self.unsteady[name], 0.0)
            self.as_written = self._run()

    def steadied(self, name: str, result: torch.Tensor) -> torch.Tensor:
        """With eager's own values in the unsteady rows, unless it has no numbers there."""
        if name not in self.unsteady:
            return result
        return self.as_written[name].to(result.dtype).where(self.unsteady[name] & (result == result), result)

    def _wider_results(self, wide: torch.dtype) -> Tensors | str:
        """Or why there are none. A GPU says so itself when memory runs out, but a host kills the process."""
        program = self._program
        needed = WIDE_COPIES * wide.itemsize * sum(each.numel() for each in program.holdings.tensors.values())
        if program.device == "cpu" and needed > host_memory_bytes() * 0.6:
            return "does not fit in memory"
        autocast, program.autocast = program.autocast, None
        try:
            tensors = program.inputs(lambda _, each: each.to(wide) if dtype_name(each.dtype) else each)
            with self._around(), computing_in(wide):
                results = program.step(program.function, tensors)
        except torch.OutOfMemoryError:
            return "does not fit in memory"
        except HostError:
            raise
        except Exception as error:
            raise_if_host(error)
            return f"raised {error_text(error)[:160]}"
        finally:
            program.autocast = autocast
        is_alike = all(
            name in results and self._has_its_form(name, results[name]) for name in self.as_written
        )
        return results if is_alike else "gives results of other shapes"

    def _agrees(self, wider: Tensors, nudged: Tensors) -> bool:
        ratios = []
        for name, written in self.as_written.items():
            if written.is_floating_point() and name in nudged and (size := ordinary_size(written)):
                least = LONG_SUM_ERROR if self._narrowest.itemsize > 2 else torch.finfo(written.dtype).eps
                usual = max(AGREES_WITHIN * _distance(nudged[name], written), least * size)
                ratios += [_distance(wider[name], written) / usual] * (name not in self._program.written)
        return not ratios or median(ratios) <= 1

    def _true_results(self, nudged: Tensors) -> Tensors:
        wide = self._wide
        wider = self._wider_results(wide)
        if not isinstance(wider, str) and self._agrees(wider, nudged):
            return wider
        why = "is further from eager than rounding explains, as when dropout draws other masks"
        self.no_wider_copy = f"a copy in {dtype_name(wide)} {wider if isinstance(wider, str) else why}"
        return self.as_written

    def _natural_sizes(self) -> dict[str, float]:
        """A bias's gradient or a running mean may cancel to nothing. Its module's other tensors do not."""
        kept = [name for name in self.as_written if name.endswith(".grad") or name in self._program.written]
        groups: dict[tuple[str, bool], dict[str, float]] = {}
        for name in (name for name in kept if self.as_written[name].is_floating_point()):
            owner = name.removesuffix(".grad").rpartition(".")[0], name.endswith(".grad")
            groups.setdefault(owner, {})[name] = ordinary_size(self.as_written[name])
        return {name: max(sizes.values()) for sizes in groups.values() for name in sizes}

    def _estimate(self) -> None:
        first, natural, survey = self._nudged(0, 1), self._natural_sizes(), self._survey
        true = dict(self._true_results(first))
        for name, written in self.as_written.items():
            value, written = as_numbers(self.steadied(name, true.pop(name))), as_numbers(written)
            if written.is_floating_point() and written.numel():
                terms = max(survey.reduced, survey.product, survey.scan)
                self._estimates[name] = Spread(value, written, self._narrowest, terms, natural.get(name, 0.0))
            else:
                self._estimates[name] = Range(value)
                self._estimates[name].add_sound(written)  # type: ignore[union-attr]
        self._add(first)
        self._add(self._nudged(0, -1))
        self._pairs = 1
        self._add_pairs(PAIRS[0])

    def _add(self, results: Tensors) -> None:
        for name, result in results.items():
            self._estimates[name].add_draw(as_numbers(self.steadied(name, result)))

    def _add_pairs(self, pairs: int) -> None:
        for seed in range(self._pairs, pairs):
            self._add(self._nudged(seed, 1))
            self._add(self._nudged(seed, -1))
        self._pairs = pairs

    @property
    def estimates(self) -> dict[str, Spread | Range]:
        if not self._pairs:
            self._estimate()
        return self._estimates

    def refine(self) -> bool:
        """More runs, which cross the ties that the first few missed. False once that has been done."""
        if self._pairs == PAIRS[1]:
            return False
        self._add_pairs(PAIRS[1])
        for seed in range(PAIRS[1]):  # the same that found the unsteady rows
            for name, step in self._steps(seed, backward=True).items():
                if isinstance(spread := self._estimates[name], Spread):
                    step = step.masked_fill(self.unsteady[name], 0.0) if name in self.unsteady else step
                    spread.add_draw(spread.true.view(step.shape) + step)
        return True
