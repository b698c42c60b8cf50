# A small study that downloads and measures nothing: snakemake --directory .test --cores 2 --sdm conda
publications: [headroom]

headroom:
  traces: {mooncake: null, wildchat: null, weka: null}

residency:
  anchors: resources/anchors.csv
  replay: l40s-reported
  campaigns:
    l40s-reported:
      role: held-out
      reported: resources/reported/l40s.csv
      protocol: {device: cuda, model: NVIDIA L40S, l2_bytes: 96000000, blobs: [0.2625, 0.5, 1.0], low_confidence: [0.2625]}
  tests:
    l40s-reported:
      training: [anchors]
      held_out: l40s-reported
      laws: [ratio-published, ratio, bytes-published, bytes, capacity, effective-capacity]
      estimator: sampled
