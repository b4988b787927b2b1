# Every specimen, in four groups. Each page opens with the check of a sound norm, for comparison.
brief: &brief {dtypes: bf16, input_file: none}
notebooks:
  - notebook: 06_your_kernel
    name: 06_arithmetic
    together: true
    parameters:
      <<: *brief
      target: triton
      specimens: padding-in-variance, cancellation, narrow-intermediate, degenerate-input, other-convention, unexplained
  - notebook: 06_your_kernel
    name: 06_calls_and_gradients
    together: true
    parameters:
      <<: *brief
      target: triton
      op: rms_norm
      specimens: special-case, target-error, refused, gradient-formula, gradient-missing, gradient-reduction
  - notebook: 06_your_kernel
    name: 06_compiler
    together: true
    parameters:
      <<: *brief
      target: torch
      specimens: sound, kernel-dropped, analysis-failed, miscompiled, rounding, scalar-widened
  - notebook: 06_your_kernel
    name: 06_memory
    together: true
    parameters:
      <<: *brief
      target: torch
      op: rms_norm
      specimens: >-
        unwritten-memory, strides-ignored, input-overwritten, out-of-bounds, index-overflow, shared-state, unrepeatable,
        stream-ignored
