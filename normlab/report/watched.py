"""What `watch` gives back."""

from dataclasses import dataclass

from normlab.core.finding import listed
from normlab.report import display
from normlab.report.records import finding_record
from normlab.report.results import Results


@dataclass(repr=False)
class Watched(Results):
    """Results that rest on the compiler's evidence, and have no measurements."""

    kernels: tuple[str, ...] = ()  # those that the compiler analysed
    failure: str = ""  # why the script was not watched to its end
    nothing_judged: str = ""

    @property
    def unchecked(self) -> str:
        return self.failure

    @property
    def unjudged(self) -> list[str]:
        return [sentence for sentence in (self.failure, self.nothing_judged) if sentence]

    @property
    def gaps(self) -> list[str]:
        return self.unjudged + self.further_gaps

    def verdict(self, name: str = "") -> str:
        analysed = [f"The compiler analysed {listed(self.kernels, 6)}."] if self.kernels else []
        is_clean = not self.faults and not self.unjudged
        return " ".join(
            [
                *self.unjudged,
                *analysed,
                *["No needed launch was seen to be dropped, and no weight to be at risk."] * is_clean,
            ]
        )

    def headline(self) -> str:
        return super().headline() if self.faults else " ".join([self.verdict(), *self.further_gaps])

    def explanation(self) -> display.Shown:
        findings = [display.finding(finding_record(finding)) for finding in self.findings]
        left_out = display.bullets(f"{self.verdict()} This was left out:", self.further_gaps)
        return display.joined([*findings, left_out])

    def _shown(self) -> display.Shown:
        return self.explanation()
