"""Runs one target's cases for the search. A subclass knows one kind of subject's sizes and values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from normlab.core.cases import Case
from normlab.core.errors import JobFailed, NotApplicable
from normlab.core.measurement import Measurement
from normlab.core.profile import Profile
from normlab.core.tracing import Event, What
from normlab.core.variety import Search
from normlab.session.session import Session
from normlab.worker.jobs import Describe

MOST_CRASHES = 3  # in one batch. Each costs a new worker, and perhaps a whole time limit
UNKNOWN = Profile("", (), (), (), ())  # of a target that cannot even be set up


class Lab(ABC):
    least_size: dict[str, int] = {}  # below which shrinking would only find another fault
    most_explained = 16  # failures that need the same changes

    def __init__(
        self,
        session: Session,
        requested: list[Case],
        search: Search,
        on_run: Callable[[], Any] = lambda: None,
    ) -> None:
        self.session, self.requested, self.search, self._on_run = session, requested, search, on_run
        self.probes: dict[Case, Measurement] = {}  # the generated cases, without those that shrinking tries
        self.controls: dict[Case, Measurement] = {}  # those that were run one by one, as shrinking does
        in_eager = self.run(case.in_eager() for case in requested)
        self.working = [each.case for each in in_eager if each.ran]
        self.given = (self.working or [in_eager[0].case])[0]
        self.dtypes = tuple(
            dict.fromkeys(case.dtype for case in self.working if case.input.item == self.given.input.item)
        )
        # Eager and small, with plain input. Every generated case starts from it, and is shrunk towards it.
        self.base = self.given

    def run(self, cases: Iterable[Case | None]) -> list[Measurement]:
        """Several workers may share them, each with its own state of the target."""
        return self.session.measure_all(dict.fromkeys(filter(None, cases)), True, self._on_run, MOST_CRASHES)

    def one(self, case: Case) -> Measurement:
        """Always in the same worker."""
        self.controls[case] = self.session.measure_all([case], False, self._on_run)[0]
        return self.controls[case]

    def expect(self, cases: Iterable[Case | None]) -> list[Case]:
        """A guess at the next runs, for idle workers. On a GPU, a new size is often a kernel to build."""
        expected = []
        for case in filter(None, cases):  # each can start while the next is made
            self.session.expect(case, self.one(self.base))
            expected.append(case)
        return expected

    def probe(self, cases: Iterable[Case | None]) -> list[Measurement]:
        """Runs generated cases, whose failures then count."""
        chosen = list(dict.fromkeys(filter(None, cases)))
        for case in (case for case in chosen if case.repeat and not case.usage.side_stream):
            self.one(case)  # these look for state
        measured = self.run(sorted(chosen, key=lambda case: -case.elements))  # the slowest first
        found = {each.case: each for each in measured}
        self.probes |= {case: found[case] for case in chosen}
        return [found[case] for case in chosen]

    def profile_of(self, case: Case) -> Profile:
        try:
            return self.session.remembered(Describe(case))
        except (JobFailed, NotApplicable):
            return UNKNOWN

    @property
    def profile(self) -> Profile:
        return self.profile_of(self.base)

    @property
    def bases(self) -> list[Case]:
        """The base in each dtype, since a kernel may have a path of its own for each."""
        return [self.base.but(dtype=dtype) for dtype in dict.fromkeys([self.base.dtype, *self.dtypes])]

    def noted(self, what: What) -> tuple[Event, ...]:
        """In the traces of all the probes."""
        return tuple(event for each in self.probes.values() for event in each.evidence.noted(what))

    def varies(self, axis: str) -> bool:
        return axis in self.search.axes

    def passes(self, case: Case | None) -> bool:
        return case is not None and self.one(case).is_right and bool(self.one(case).having("ok"))

    def cures(self, failure: Measurement, **changes: Any) -> bool:
        """Whether this change mends every tensor that is wrong."""
        control = self.one(failure.case.but(repeat=False, **changes))
        if not failure.ran:
            return control.is_right
        return all(
            name in control.tensors and failure.tensors[name].is_cured_in(control.tensors[name])
            for name in failure.faulty
        )

    @abstractmethod
    def settle(self) -> None:
        """Chooses the base."""

    @abstractmethod
    def sizes(self, case: Case) -> dict[str, int]: ...

    @abstractmethod
    def variant(self, case: Case, sizes: dict[str, int] | None = None, **changes: Any) -> Case | None:
        """None for sizes or values that the op does not take."""

    @abstractmethod
    def try_inputs(self) -> None:
        """Probes with other sizes and values."""

    @abstractmethod
    def ragged(self, base: Case) -> list[Case]:
        """Where an access is most likely to run past a tensor's end."""

    def likely_inputs(self) -> Iterable[Case | None]:
        """Those that `try_inputs` will start with if the target passes them, the slowest first."""
        return []

    def preceded(self, base: Case) -> list[Case]:
        """Those for which the op can make earlier calls of other sizes."""
        return []

    def to_pair(self, base: Case) -> Iterator[Case]:
        """The passing probes that are worth trying again in inference and in fine-tuning."""
        return (case for case, each in self.probes.items() if each.is_right and case.but(layout=None) == base)

    def is_doubtful(self, failure: Measurement) -> bool:
        """Whether a generated case may fail through no fault of the target's."""
        return False

    def meets_a_hardware_limit(self, raised: Measurement) -> bool:
        """Whether an error that is no refusal comes from the size of a grid."""
        return False

    def size_words(self, name: str, size: int) -> str:
        return f"{name} = {size}"
