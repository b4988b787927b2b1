# The default batch, which `normlab render` and `make report` run.
notebooks:
  - {notebook: 01_reproduce, together: true}
  - {notebook: 02_root_cause, together: true}
  - notebook: 03_precision
    together: true
    parameters:
      targets: torch, triton, liger==0.6.2
  - {notebook: 04_versions, together: true}
  - notebook: 05_performance  # timing needs the machine to itself
    parameters:
      widths: 768, 4096, 16384  # speed.yaml has all ten
  - {notebook: 06_your_kernel, together: true}
  - {notebook: 07_your_model, together: true}
