# Every specimen, after a check of the shared LayerNorm.
notebooks:
  - notebook: 06_your_kernel
    parameters:
      target: triton
      specimens: all
