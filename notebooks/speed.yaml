# The full comparison of speed. It needs a GPU. Add -p tuned true for Inductor with its tuning on, which is slow.
notebooks:
  - notebook: 05_performance
    name: 05_bf16
    parameters:
      peers: torch, inductor, liger, cudnn
  - notebook: 05_performance
    name: 05_real_shapes
    parameters:
      real_shapes: true
  - notebook: 05_performance
    name: 05_rms_norm
    parameters:
      op: rms_norm
      peers: torch, inductor, liger, cudnn
  - notebook: 05_performance
    name: 05_rms_norm_with_add
    parameters:
      op: rms_norm
      fused_add: true
      peers: torch, inductor
  - notebook: 05_performance
    name: 05_other_dtypes
    parameters:
      dtypes: fp16, fp32
      peers: none
  - notebook: 05_performance
    name: 05_other_widths
    parameters:
      widths: 1000, 1001, 1600, 2560, 4097, 7168, 50256, 50257, 262144
      peers: torch
