"""What counts as a failure in one measurement, and whether another case still has it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from normlab.core.measurement import CLEARLY, Measurement, Reason
from normlab.core.tracing import What


class Sign(Enum):
    RESULT = auto()
    MISSING = auto()
    STRAY = auto()
    RACE = auto()
    OVERWRITE = auto()
    ERROR = auto()
    LOST_LAUNCH = auto()  # or one whose analysis failed


def _errors(measurement: Measurement) -> list[str]:
    rows = (measurement.tensors[name] for name in measurement.having("raised"))
    return [row.location or row.detail[:40] for row in rows]


def _lost_launches(measurement: Measurement) -> list[str]:
    launches = measurement.evidence.analysed
    dropped = [each.location for each in launches if each.dropped and measurement.faulty]
    return dropped or [each.location for each in launches if each.failure]


# The tensors or the places that show each sign.
_SHOWN_IN: dict[Sign, Callable[[Measurement], list[str] | tuple[str, ...]]] = {
    Sign.RESULT: lambda each: [name for name in each.faulty if name not in each.because(Reason.MISSING)],
    Sign.MISSING: lambda each: each.because(Reason.MISSING),
    Sign.STRAY: lambda each: [event.place.location for event in each.evidence.noted(What.STRAY)],
    Sign.RACE: lambda each: [event.place.location for event in each.evidence.noted(What.RACE)],
    Sign.OVERWRITE: lambda each: each.evidence.overwritten if each.case.mode == "eager" else (),
    Sign.ERROR: _errors,
    Sign.LOST_LAUNCH: _lost_launches,
}


@dataclass(frozen=True)
class Symptom:
    sign: Sign
    names: tuple[str, ...]

    def left_in(self, measurement: Measurement) -> "Symptom | None":
        shown = _SHOWN_IN[self.sign](measurement)
        names = tuple(name for name in self.names if name in shown)
        return replace(self, names=names) if names else None

    def cured_in(self, control: Measurement, failure: Measurement) -> "Symptom | None":
        """The part of it that the control is rid of."""
        if not control.ran or (
            control.having("raised") and self.sign != Sign.ERROR and not control.having("ok")
        ):
            return None
        names = tuple(name for name in self.names if self._is_cured(name, control, failure))
        return replace(self, names=names) if names else None

    def _is_cured(self, name: str, control: Measurement, failure: Measurement) -> bool:
        if self.sign != Sign.RESULT:
            return name not in _SHOWN_IN[self.sign](control)
        if not failure.ran:  # its one row stands for the whole call
            return not control.faulty
        before, after = failure.tensors[name], control.tensors.get(name)
        if after is None:  # an extra output has a row only while it is unwritten
            return before.verdict == "unwritten" and before.error_rms is None
        # An error near its limit crosses it with any change, which shows nothing about that change.
        is_near_both_times = not before.is_clearly_wrong and after.excess * CLEARLY > 1
        return before.is_cured_in(after) and not is_near_both_times


def symptoms(measurement: Measurement) -> Iterator[Symptom]:
    for sign, shown_in in _SHOWN_IN.items():
        if names := tuple(dict.fromkeys(shown_in(measurement))):
            yield Symptom(sign, names)
