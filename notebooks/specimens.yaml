# Every specimen, and the shared LayerNorm's error at the size that its guarantees name.
notebooks:
  - notebook: 06_your_kernel
    name: 06_specimens
    parameters:
      target: triton
      specimens: all
  - notebook: 03_precision
    name: 03_shared_layernorm
    parameters:
      targets: torch, triton, liger
      modes: eager
      shape: 4096x768
