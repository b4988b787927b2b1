# An example of a sweep: one rendered notebook for each combination.
#   normlab render notebooks/sweep.yaml --out results/sweep
timeout: 900  # seconds for each notebook
notebooks:
  - notebook: 06_your_kernel
    name: check
    parameters:
      input_file: none
      specimens: none
    sweep:
      target: [triton, liger==0.6.3]
      dtypes: [bf16, fp16]
      shape: [32x768, 32x1000]
