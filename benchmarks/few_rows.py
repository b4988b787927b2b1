"""GPU time of the shared LayerNorm and torch's on few rows: python benchmarks/few_rows.py"""

import pandas as pd

import normlab as nl
from normlab.report.records import hardware

ROWS, WIDTHS = (1, 512, 4096), (768, 4096, 16384)

if __name__ == "__main__":
    chosen = nl.implementations("triton", peers="torch")
    times = pd.concat(
        nl.time_kernels(chosen, width, elements=rows * width) for width in WIDTHS for rows in ROWS
    )
    table = times.pivot(index=["pass", "implementation"], columns=["width", "rows"], values="microseconds")
    print(f"{hardware(nl.environment())}, in microseconds\n\n{table.round(1).to_string()}")
