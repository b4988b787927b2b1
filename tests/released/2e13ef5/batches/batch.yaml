# The default batch, which `normlab render` and `make report` run.
notebooks:
  - 01_reproduce
  - 02_root_cause
  - notebook: 03_precision
    parameters:
      targets: torch, triton, liger==0.6.2
  - 04_versions
  - notebook: 05_performance
    parameters:
      widths: 768, 4096, 16384  # speed.yaml has all ten
  - 06_your_kernel
