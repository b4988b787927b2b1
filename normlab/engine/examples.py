"""A user's example at other sizes and values."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from normlab.core.cases import PLAIN_ATTENTION, Case
from normlab.core.errors import JobFailed, NotApplicable, unknown
from normlab.core.measurement import CURED_BY, Comparison, Measurement
from normlab.core.variety import MASKED, Space
from normlab.engine import coverage, ties
from normlab.engine.axes import each_config
from normlab.engine.kinds import OFFSET_LIMIT
from normlab.engine.lab import Lab
from normlab.worker.jobs import Explore, SumsMore, Vary

SMALL = 2**13  # elements. A larger example is cut down to about this, and the probes start from there
MOST_ELEMENTS = 2**20
FEW = 13
USUAL_SIZES = (1, 2, 3, FEW, 48)
UNEVEN_SIZES = (5, 7, 11, 19, 23, 37)
MANY_ROWS = 277  # more than twice a GPU's processors, over which a kernel may share its rows
LONG_ROWS = (4099, 70001)  # the second is past the largest block that is in common use
MULTIPLES = (1, 2, 8, 16)  # for a reference that takes, say, only even sizes
GRADIENT_OFFSET = 4
CASES_PER_EFFORT = 60
OTHER_SEEDS = 2
PEAK = 4  # a sound tensor's largest error, over its RMS error


def _is_slight(row: Comparison, usual: Comparison | None) -> bool:
    return bool(usual and row.max_abs and row.max_abs <= PEAK * (usual.limit_rms or 0))


class ExampleLab(Lab):
    most_explained = 4
    space = Space()
    _leaders: dict[str, str] = {}  # of the sizes that follow another, and so are not in the space

    def sizes(self, case: Case) -> dict[str, int]:
        """They are those of the first example of a list."""
        usual, moved = (
            self.space.sizes if case.input.item == self.given.input.item else {},
            dict(case.input.sizes),
        )
        return {name: moved.get(name, size) for name, size in usual.items()}

    def variant(self, case: Case, sizes: dict[str, int] | None = None, **changes: Any) -> Case | None:
        if any(size not in self.search.sizes.get(name, [size]) for name, size in (sizes or {}).items()):
            return None
        every = self.sizes(case) | (sizes or {})
        moved = {name: size for name, size in every.items() if size != self.space.sizes[name]}
        moved |= {name: moved[leader] for name, leader in self._leaders.items() if leader in moved}
        changed = case.but(sizes=tuple(moved.items()), **changes)
        question = self._question_about(changed)
        if changed.input.item != self.given.input.item:
            return changed
        if question.case == self.given:
            return changed.but(shape=self.given.shape)
        with suppress(JobFailed, NotApplicable):  # a reference can die of sizes that it does not check
            shaped = self.session.remembered(question)
            return shaped and changed.but(shape=shaped.shape)
        return None

    def _question_about(self, case: Case) -> Vary:
        return Vary(self.given.but(input=case.but(layout=None, rounded_to=None).input))

    def _those_it_takes(self, cases: list[Case]) -> list[Case | None]:
        self.session.ahead([self._question_about(case) for case in cases])
        return [self.variant(case) for case in cases]

    def _near(self, case: Case, name: str, size: int) -> Case | None:
        rounded = dict.fromkeys(-(-size // step) * step for step in MULTIPLES)
        found = next(filter(None, (self.variant(case, {name: each}) for each in rounded)), None)
        return found if found and found.elements <= MOST_ELEMENTS else None

    def _runs(self, case: Case) -> bool:
        return self.one(case).ran or bool(self.one(case).faulty)

    def _is_taken(self, case: Case) -> bool:
        return case.elements > MOST_ELEMENTS or self._runs(case)

    def _cut_down(self, case: Case, most_elements: int, takes: Callable[[Case], bool]) -> Case:
        for most in (256, 64, 16, 4):
            for name in sorted(self.space.sizes, key=lambda name: name in self.space.innermost):
                is_large = case.elements > most_elements and self.sizes(case)[name] > most
                smaller = self.variant(case, {name: most}) if is_large else None
                if smaller and takes(smaller):
                    case = smaller
        return case

    def settle(self) -> None:
        dtype = "fp32" if "fp32" in self.dtypes else (self.given.dtype, *self.dtypes)[-1]
        case = self.given.but(dtype=dtype, repeat=False, memory="poison", autotune=False)
        plain = self.one(self.given)
        if all(self.one(each).lacks_backward for each in self.working):  # most of a reference's cost
            case = case.but(backward=False)
        if (self.varies("sizes") or self.varies("values")) and not (plain.having("raised") and not plain.ran):
            with suppress(JobFailed, NotApplicable):
                self.space = self.session.remembered(Explore(self.given))
        for name in (
            self.search.sizes.keys() - self.space.sizes.keys() if self.space.sizes or plain.ran else ()
        ):
            raise unknown("size", name, self.space.sizes)
        if self.varies("sizes") and plain.ran:
            self._leaders = ties.leaders(self, case)
            free = {name: size for name, size in self.space.sizes.items() if name not in self._leaders}
            self.space = replace(self.space, sizes=free)
        for name, sizes in self.search.sizes.items() if self.space.sizes else ():
            case = case if self.sizes(case)[name] in sizes else self.variant(case, {name: min(sizes)}) or case
        # A view of a vast tensor is cut down too, since a copy of it is dense.
        most_elements = (
            0 if self.profile_of(self.given).longest_span > OFFSET_LIMIT and case.elements <= SMALL else SMALL
        )
        if self.varies("sizes"):  # on a GPU, each step that is run is a kernel to build
            small = self._cut_down(case, most_elements, lambda step: True)
            is_taken = small == case or self._is_taken(small)
            case = small if is_taken else self._cut_down(case, most_elements, self._is_taken)
        is_new = case.input != self.given.input or plain.ran
        self.base = case if is_new and self.one(case).ran else self.given

    def _sizes_for(self, name: str, blocks: Iterable[int]) -> Iterable[int]:
        if name in self.search.sizes:
            return self.search.sizes[name]
        base = self.base
        own, longest = self.sizes(base)[name], LONG_ROWS[0] if name in self.space.innermost else MANY_ROWS
        around = [size for block in blocks for size in (block, block + 1, 2 * block + 3) if size < longest]
        sizes = dict.fromkeys([*USUAL_SIZES, own - 1, own + 1, own * 3 // 4, 2 * own, *around])
        return [
            size for size in sizes if size > 0 and base.elements * size <= 8 * own * max(SMALL, base.elements)
        ]

    def _one_size_at_a_time(self) -> Iterator[Case | None]:
        for name in self.space.sizes:
            for size in self._sizes_for(name, self.one(self.base).evidence.blocks[-3:]):
                yield self._near(self.base, name, size)

    def likely_inputs(self) -> Iterator[Case | None]:
        if self.varies("sizes") and self.one(self.base).is_right and self.base.elements <= MOST_ELEMENTS:
            least = self._with_first(self.base, {name: [2] for name in self.space.sizes})
            yield from (self._with_first(least, each) for each in reversed(self._long_sizes()))
            yield least
            yield from self._one_size_at_a_time()

    def _with_first(self, case: Case, choices: dict[str, list[int]]) -> Case:
        for name, sizes in choices.items():
            case = next(filter(None, (self._near(case, name, size) for size in sizes)), case)
        return case

    def _with_sizes(self, case: Case, choices: dict[str, list[int]]) -> Case:
        """For each name, the first size that the reference and the target take."""
        first = self._with_first(case, choices)
        if self._runs(first):  # on a GPU, each step on the way there would be a kernel to build
            return first
        for name, sizes in choices.items():
            found = (self._near(case, name, size) for size in sizes)
            case = next((each for each in found if each and self._runs(each)), case)
        return case

    def _uneven(self) -> Case:
        """No two sizes are equal, and none is a power of two, as far as the target allows."""
        picks = {
            name: [UNEVEN_SIZES[place % 6] + 32 * (name in self.space.innermost), 48 + 32 * (place % 2)]
            for place, name in enumerate(self.space.sizes)
        }
        return self._with_sizes(self.base, picks if self.varies("sizes") else {})

    def ragged(self, base: Case) -> list[Case]:
        return list(dict.fromkeys([self._uneven().but(dtype=base.dtype), base]))

    def _least(self, passed: list[Case]) -> Case:
        """Its sizes are as small as they can be without being 1."""
        short = {
            name: sorted({self.sizes(case)[name] for case in passed} - {1})[:1] for name in self.space.sizes
        }
        return self._with_sizes(self.base, short)

    def _long_sizes(self) -> list[dict[str, list[int]]]:
        return [
            {name: [size, -(-size // 64) * 64]}
            for name in self.space.sizes
            for size in (
                LONG_ROWS if name in self.space.innermost and not self.space.has_products else (MANY_ROWS,)
            )
        ]

    def _one_long_size(self, least: Case) -> list[Case]:
        self.run(self._with_first(least, each) for each in self._long_sizes())  # side by side
        return [self._with_sizes(least, each) for each in self._long_sizes()]

    def _sums_over(self, name: str, least: Case, longer: Case) -> bool:
        """In a kernel's loop. A block that grew with the size is none, and would be slow to build."""
        short, size, seen = self.sizes(least)[name], self.sizes(longer)[name], self.probes[longer].evidence
        new_blocks = set(seen.blocks) - set(self.one(least).evidence.blocks)
        if seen.launches and short < MANY_ROWS <= size < LONG_ROWS[0] and max(new_blocks, default=0) < size:
            with suppress(JobFailed, NotApplicable):
                return self.session.remembered(SumsMore(longer, least, size / short))
        return False

    def _long_sums(self, least: Case, longer: list[Case]) -> Iterator[Case | None]:
        """A 16-bit accumulator shows only after many turns of a loop, and only over enough results."""
        for case, name in itertools.product(longer, self.space.sizes):
            if self._sums_over(name, least, case):
                others = [each for each in self.space.sizes if each != name and self.sizes(case)[each] < FEW]
                size = LONG_ROWS[0] if self.sizes(case)[name] == MANY_ROWS else LONG_ROWS[0] // 64 * 64
                wider = self._with_sizes(case, {each: [FEW] for each in others[-2:]})
                yield self._near(wider, name, size) or self._near(case, name, size)

    def _other_values(self, starts: list[Case], widest: list[Case]) -> Iterator[Case]:
        """Further starts get the changes to the largest tensor only, and the widest a long mask."""
        space = self.space
        masks = [each for each in space.changes if each[1] == MASKED][:1]
        yield from (case.but(change=mask) for case in widest for mask in masks)
        for place, start in enumerate(starts):
            changes = [each for each in space.changes if not place or each[0] == space.changes[0][0]]
            yield from (start.but(change=change) for change in changes)
            yield from [start.but(gradient_offset=GRADIENT_OFFSET)] * start.backward
        for name, value in space.numbers.items():
            # One below 1 may be a probability. One near 0 is an eps, which matters only when it is larger.
            factors = (
                (0.25, 2) if abs(value) >= 1 else (0.25,) if abs(value) > 1e-3 else (0.25, 0.1 / abs(value))
            )
            yield from (starts[0].but(number=(name, value * factor)) for factor in factors)

    def _at_random(self) -> Iterator[Case | None]:
        draw = random.Random(self.base.seed)
        for _ in range(CASES_PER_EFFORT * (self.search.effort - 1)):
            case = self.base
            for name in self.space.sizes if self.varies("sizes") else ():
                size = draw.choice(self.search.sizes.get(name) or [int(2 ** draw.uniform(0, 8))])
                found = self._near(case, name, size)
                case = found if found and found.elements <= 8 * SMALL else case
            yield self.variant(
                case, change=draw.choice([None, *(self.space.changes if self.varies("values") else ())])
            )

    def _passing(self, cases: Iterable[Case | None]) -> list[Case]:
        return [each.case for each in self.probe(cases) if each.is_right]

    def try_inputs(self) -> None:
        """Each phase starts from cases that passed, since any other would only fail again."""
        starts, widest = self._passing([self.base]), list[Case]()
        if not starts or self.base.elements > MOST_ELEMENTS:
            return
        if self.varies("sizes"):
            least = self._least(self._passing(self._one_size_at_a_time()))
            widest = sorted(self._passing(self._one_long_size(least)), key=lambda case: case.width)
            coverage.start_early(self)
            self.probe(self._long_sums(least, widest))
            starts += [case for case in widest if case.width <= SMALL][-1:]
            starts += [
                case
                for case in self._passing(self._uneven().but(dtype=each.dtype) for each in self.bases)
                if case.dtype == self.base.dtype
            ]
        if self.varies("configs"):
            self.probe(case for start in starts[1:] for case in each_config(self, start))
        if self.varies("values"):
            starts = list(dict.fromkeys(starts + self._passing(self.bases)))
            self.probe(self._those_it_takes(list(self._other_values(starts, widest[-1:]))))
        self.probe(self._at_random())

    def _is_torchs_own(self, failure: Measurement) -> bool:
        """A target that calls torch's fused attention can do nothing about that op's faults."""
        may_be = self.space.has_products and not failure.evidence.launches
        return may_be and self.one(failure.case.but(steadied=PLAIN_ATTENTION)).is_right

    def _is_residue(self, failure: Measurement) -> bool:
        """At a tiny size a result may cancel, and leave an error that the usual size would be allowed."""
        usual, own = self.sizes(self.base), self.sizes(failure.case)
        rows = {name: failure.tensors[name] for name in failure.faulty}
        is_finite = all(row.verdict == "wrong" and not row.nan + row.inf for row in rows.values())
        if own == usual or any(own[name] > usual[name] for name in own) or not is_finite:
            return False
        fuller = self.variant(failure.case, usual)
        return bool(fuller) and all(
            _is_slight(row, self.run([fuller])[0].tensors.get(name)) for name, row in rows.items()
        )

    def _is_by_chance(self, failure: Measurement) -> bool:
        """Among a hundred cases, one may pass its limit by chance. It would not do so on other values too."""
        if failure.having("unwritten") or any(
            failure.tensors[name].excess > CURED_BY for name in failure.faulty
        ):
            return False
        return not any(
            self.one(failure.case.but(seed=failure.case.seed + 1 + more)).faulty
            for more in range(OTHER_SEEDS)
        )

    def is_doubtful(self, failure: Measurement) -> bool:
        case = failure.case
        is_generated = (
            case.input.sizes or case.input.change or case.input.number or case.usage.gradient_offset
        )
        return bool(is_generated) and (
            self._is_residue(failure) or self._is_torchs_own(failure) or self._is_by_chance(failure)
        )
