# The full map. It needs no GPU, and downloads several GB for each torch release.
notebooks:
  - notebook: 04_versions
    timeout: 14400
    parameters:
      liger_versions: all
      torch_versions: ["2.8.0", "2.9", "2.10", "2.11", "2.12", "2.13", "2.14", "2.15", newest]
