"""How many one-line bugs `check` finds in Liger's and fla's kernels: python benchmarks/mutants.py [OP ...]

Each mutant is made mechanically, in a temporary copy of the op's file. It is found if it gets a fault of a
new kind, or more failing cases of a kind that the unchanged op has too. One that survives is compared with
the unchanged op by mutant_oracle.py, since many a slip is harmless. One that never runs is left out.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

import normlab as nl
from mutant_ops import OPS
from mutating import WRAPS, Mutant, mutants, spread
from normlab.core.cache import cache_folder
from normlab.report.records import hardware
from normlab.session import index
from normlab.session.releases import provide_liger

HERE = Path(__file__).resolve().parent
LIGER, OTHERS = "liger==0.8.7", ("fla-core==0.6.2", "einops")
TAIL = """

import types as _types
from mutant_ops import OPS as _OPS
_op, _own = _OPS[{op!r}], _types.SimpleNamespace(**globals())
reference, example = _op.reference, _op.example or (lambda device: _op.make(device, 8, 128))
def target(*given):
    return _op.call(_own, *given)
"""
# Those that an author would pass to assert_close, as rtol and atol.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2}


@dataclass
class Seen:
    runs: bool = False
    is_close: bool = False
    launched: set[str] = field(default_factory=set)
    findings: list[tuple[str, int, list[int], str]] = field(
        default_factory=list
    )  # kind, cases, lines, summary
    seconds: float = 0.0

    def new_beside(self, unchanged: "Seen") -> list[tuple[str, int, list[int], str]]:
        usual = {
            kind: sum(each[1] for each in unchanged.findings if each[0] == kind) for kind, *_ in self.findings
        }
        return [
            each
            for each in self.findings
            if sum(own[1] for own in self.findings if own[0] == each[0]) > usual[each[0]]
        ]


def packages() -> list[str]:
    folder = cache_folder("mutants") / "-".join(OTHERS)
    if not folder.exists():
        index.pip("install", "--no-deps", "--target", str(folder), *OTHERS)
    return [str(provide_liger(LIGER, use_installed=False)[1]), str(folder)]


def saved(folder: str, name: str, op: str, source: str) -> Path:
    """With its lines where they were."""
    file = Path(folder, f"{name}.py")
    file.write_text(f"import sys; sys.path[:0] = {[*packages(), str(HERE)]!r}; {source}{TAIL.format(op=op)}")
    return file


def passes_assert_close(results: nl.Results) -> bool:
    plain = results.one()
    if (
        not plain.ran
        or plain.having("raised", "crashed")
        or any(not plain.tensors[name].elements for name in plain.faulty)
    ):
        return False
    tensors = nl.tensors(plain)
    pairs = [
        (tensors[name.removesuffix("_reference")], each)
        for name, each in tensors.items()
        if name.endswith("_reference")
    ]
    tolerance = max(TOLERANCES.get(each.dtype, 0) for each in tensors.values())
    return all(torch.allclose(got.double(), true, tolerance, tolerance) for got, true in pairs)


def checked(job: tuple[str, str]) -> Seen:
    op, source = job
    with tempfile.TemporaryDirectory() as folder:
        file, started = saved(folder, f"{op}_mutant", op, source), time.monotonic()
        try:
            results = nl.check(
                f"{file}:target", modes="eager", reference=f"{file}:reference", example=f"{file}:example"
            )
        except nl.UsageError:
            return Seen()
        plain, seconds, findings = results.one(), time.monotonic() - started, []
        for each in (
            each for each in results.findings if each in results.faults or each.kind == "index-overflow"
        ):
            lines = [
                int(line.location.rpartition(":")[2]) for line in each.lines if file.name in line.location
            ]
            findings.append(
                (each.kind, each.cases_spoiled if each in results.faults else len(lines), lines, each.summary)
            )
        return Seen(
            not plain.having("raised"),
            passes_assert_close(results),
            set(plain.evidence.launches),
            findings,
            seconds,
        )


def oracle(op: str, original: str, mutant: Mutant) -> str:
    if mutant.sort == WRAPS:
        return "it cannot be tried without gigabytes, so it counts as wrong"
    with tempfile.TemporaryDirectory() as folder:
        files = saved(folder, "original", op, original), saved(folder, "mutant", op, mutant.source)
        done = subprocess.run(
            [sys.executable, HERE / "mutant_oracle.py", op, *files], capture_output=True, text=True
        )
    return done.stdout.strip().rpartition("\n")[2] or f"the oracle died: {done.stderr[-300:]}"


def judged(job: tuple[str, str, Mutant, Seen]) -> tuple[str, str, bool]:
    """The outcome, a line of text, and whether assert_close fails on the example."""
    op, original, mutant, unchanged = job
    seen = checked((op, mutant.source))
    new, about = (
        seen.new_beside(unchanged),
        f"{op}:{mutant.line}, {mutant.sort}, {seen.seconds:.0f} s: {mutant.code}",
    )
    if not seen.runs:
        return "never runs", about, False
    if new:
        is_located = any(mutant.line in lines for _, _, lines, _ in new)
        return (
            "found at its line" if is_located else "found",
            f"{about}\n    {[each[::2] for each in new]}",
            not seen.is_close,
        )
    verdict = oracle(op, original, mutant)
    return (
        "harmless" if verdict == "no difference" else "missed",
        f"{about}\n    {verdict}",
        not seen.is_close,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=list(OPS))
    parser.add_argument("--each", type=int, default=6, help="mutants of each op")
    parser.add_argument("--seed", default="0")
    arguments = parser.parse_args()
    os.environ["NORMLAB_WORKERS"] = "1"
    files = {op: [Path(folder, OPS[op].file) for folder in packages()] for op in arguments.ops}
    sources = {op: next(filter(Path.exists, files[op])).read_text() for op in files}
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        unchanged = dict(zip(sources, pool.map(checked, sources.items(), 1), strict=True))
        jobs = []
        for op, seen in unchanged.items():
            told = [f"{kind}: {summary}" for kind, _, _, summary in seen.findings]
            closeness = "passes" if seen.is_close else "fails"
            print(
                f"{op}, unchanged, {seen.seconds:.0f} s, {closeness} assert_close:",
                *told,
                sep="\n  ",
                flush=True,
            )
            picked = spread(
                list(mutants(sources[op], seen.launched)), arguments.each, f"{op} {arguments.seed}"
            )
            jobs += [(op, sources[op], mutant, seen) for mutant in picked]
        outcomes = []
        for outcome, text, fails_on_example in pool.imap_unordered(judged, jobs):
            print(f"{outcome}: {text}", flush=True)
            outcomes += [(outcome, fails_on_example)] * (outcome not in ("harmless", "never runs"))
    found = [outcome for outcome, _ in outcomes if outcome != "missed"]
    print(hardware(nl.environment()))
    print(
        f"Of {len(jobs)} mutants, {len(outcomes)} run and are wrong. check found "
        f"{len(found)}, and gave the line of {found.count('found at its line')}. assert_close on the example "
        f"found {sum(fails for _, fails in outcomes)}."
    )
