# Runs every experiment that is sealed for the H100, each as a job of its own:
# cachecliff run --config config/h100.yaml --profile slurm
# For the H200 or the L40S, change both names. `measure: [survival, pollution]` runs only those.

residency:
  devices:
    h100:
      measure: true
      job:
        gpu_type: h100
