"""How the time and host memory of one case grow with its size: python benchmarks/scaling.py"""

import pandas as pd

import normlab as nl
from footprint import measured
from normlab.report.records import hardware

WIDTH = 4096
# A GPU ends at 2^30 elements. The interpreter is far slower, so a CPU stops sooner.
GPU_ROWS, CPU_ROWS = (256, 2560, 25_600, 256_000, 2**30 // WIDTH), (25, 250, 2500)


def cost(rows: int) -> dict[str, object]:
    with measured() as used:
        seen = nl.judge(nl.cases("triton", shape=(rows, WIDTH))).one()
    return {"elements": rows * WIDTH, "ok": seen.having("ok")} | vars(used)


if __name__ == "__main__":
    environment = nl.environment()
    cost(8)  # builds the kernels
    table = pd.DataFrame(map(cost, CPU_ROWS if environment["device"] == "cpu" else GPU_ROWS))
    print(f"{hardware(environment)}\n\n{nl.table(table)!r}")
