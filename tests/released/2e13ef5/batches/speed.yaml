# The full comparison of speed. It needs a GPU. Tuned Inductor takes minutes, and -p tuned false leaves it out.
notebooks:
  - notebook: 05_performance
    name: 05_bf16
    parameters:
      modes: eager, compiled
      tuned: true
  - notebook: 05_performance
    name: 05_other_dtypes
    parameters:
      dtypes: fp16, fp32
      peers: none
  - notebook: 05_performance
    name: 05_other_widths
    parameters:
      widths: 1000, 1001, 1600, 2560, 4097, 7168, 50257, 262144
      peers: torch
