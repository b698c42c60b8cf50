# The live held-out test on an L40S: cachecliff run --config config/l40s.yaml --profile slurm
# It stands beside the test on the reported figures.

residency:
  campaigns:
    l40s:
      role: held-out
      protocol:
        device: cuda
        model: NVIDIA L40S
        l2_bytes: 100663296
        blobs: [0.25, 0.5, 1.0]
        repeats: 20
        arms: [unprotected, protected]
        low_confidence: [0.25]
      job:
        gpu_type: l40s
  tests:
    l40s:
      training: [anchors]
      held_out: l40s
      laws: [ratio-published, ratio, bytes-published, bytes, capacity, effective-capacity]
