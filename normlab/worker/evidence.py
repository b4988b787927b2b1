"""Turns what was recorded during a compile and a call into plain data."""

from normlab.core.evidence import Evidence
from normlab.core.privacy import scrub
from normlab.hooks.compiler import Compilation
from normlab.hooks.launches import Launches


def gather(launches: Launches, compilation: Compilation, compiled: bool) -> Evidence:
    analysed = compilation.analyses.launches()

    def own(name: str) -> str:
        return compilation.own_names.get(name, name)

    return Evidence(
        forward_launches=tuple(dict.fromkeys(map(own, launches.forward))),
        backward_launches=tuple(dict.fromkeys(map(own, launches.backward))),
        direct_launches=tuple(launches.direct),
        lowered=tuple(dict.fromkeys(compilation.analyses.lowered)),
        analysis_failures=tuple(dict.fromkeys(launch.failure for launch in analysed if launch.failure)),
        analysed=analysed,
        donations=tuple(compilation.analyses.donations),
        scalar_types={own(name): types for name, types in launches.scalars.items()},
        blocks=tuple(sorted(each for each in launches.constants if each >= 4 and each.bit_count() == 1)),
        widened=compilation.widened,
        programs=tuple(map(scrub, compilation.programs)),
        graphs=compilation.graphs if compiled else 0,
        graph_breaks=tuple(map(scrub, compilation.graph_breaks)) if compiled else (),
    )
