# The default study. config/README.md explains how to change it; workflow/schemas/ describes every key.

residency:
  anchors: resources/anchors.csv
  # The test on the publication's own figures, which is not blind.
  replay: l40s-reported

  # Blobs and pollution levels are shares of the device's L2.
  campaigns:
    l40s-reported:
      role: held-out
      reported: resources/reported/l40s.csv
      # The publication's own units: a 96 MB cache, and blobs of 25.2, 48 and 96 MB.
      protocol:
        device: cuda
        model: NVIDIA L40S
        l2_bytes: 96000000
        blobs: [0.2625, 0.5, 1.0]
        low_confidence: [0.2625]
    cpu-training:
      role: training
      protocol: {device: cpu, blobs: [0.5]}
    cpu-held-out:
      role: held-out
      protocol: {device: cpu, blobs: [0.26, 1.0]}
    # A seal takes its CPU from its training campaign. These have their own, as the published ones ran on another machine.
    cpu-lru-training:
      role: training
      protocol: {device: cpu, blobs: [0.5]}
    cpu-lru:
      role: held-out
      protocol:
        device: cpu
        blobs: [0.125, 0.25, 0.75]
        levels: [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.2, 1.5]
    cpu-writes:
      role: held-out
      protocol: {kind: pollution, device: cpu, blobs: [0.25]}

    # The three follow-ups that the publication designed and never ran.
    l40s-dense:
      role: held-out
      seal_only: true
      protocol:
        device: cuda
        model: NVIDIA L40S
        l2_bytes: 100663296
        blobs: [0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1.0]
        levels: &dense [0, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5,
                        0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1.0, 1.25, 1.5]
        arms: [unprotected]
    set-conflict:
      role: held-out
      seal_only: true
      protocol: {kind: set-conflict, device: cuda, model: NVIDIA L40S, l2_bytes: 100663296}
    byte-true:
      role: held-out
      seal_only: true
      protocol: {kind: byte-true, device: cuda, model: NVIDIA L40S, l2_bytes: 100663296}

  # The tests with `estimator: sampled` were published before a seal named its estimators, and keep their seals.
  tests:
    l40s-reported:
      training: [anchors]
      held_out: l40s-reported
      laws: &gpu-laws [ratio-published, ratio, bytes-published, bytes, capacity, effective-capacity]
      estimator: sampled
    cpu: {training: [cpu-training], held_out: cpu-held-out, estimator: sampled}
    cpu-lru: {training: [cpu-lru-training], held_out: cpu-lru, laws: [lru, lru-whole, ratio]}
    cpu-writes: {training: [cpu-lru-training], held_out: cpu-writes, laws: []}
    l40s-dense: {training: [anchors], held_out: l40s-dense, laws: *gpu-laws, estimator: sampled}
    set-conflict: {training: [anchors], held_out: set-conflict, laws: []}
    byte-true: {training: [anchors], held_out: byte-true, laws: []}

  # Each experiment is sealed for its device, as a test such as h100-survival, and waits for `cachecliff probe --all`.
  # The H100's blob of 0.48 and the H200's of 0.4 are the publication's 24 MiB.
  devices:
    l40s:
      model: NVIDIA L40S
      l2_bytes: 100663296
      # Its other two experiments are the tests set-conflict and byte-true above.
      experiments:
        survival: {blobs: [0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1.0], levels: *dense}
        pollution: {}
    h100:
      model: NVIDIA H100 80GB HBM3
      l2_bytes: 52428800
      steps_of: h100
      experiments:
        survival: {blobs: [0.125, 0.25, 0.375, 0.48, 0.625, 0.75, 0.875, 1.0], levels: *dense}
        pollution: {}
        set-conflict: {}
        byte-true: {}
        step-times: {}
    h200:
      model: NVIDIA H200
      l2_bytes: 62914560
      steps_of: h200
      experiments:
        survival: {blobs: [0.125, 0.25, 0.4, 0.5, 0.625, 0.75, 0.875, 1.0], levels: *dense}
        pollution: {}
        set-conflict: {}
        byte-true: {}
        step-times: {}

headroom:
  gpu_tokens: 65536
  traces:
    mooncake: {title: Mooncake, source: mooncake}
    # The file has no conversation ids: `turns` rebuilds them. 64 tokens is the publication's block size.
    wildchat: {title: WildChat, source: wildchat, format: turns, regroup: 64}
    weka: {title: WEKA agents, source: weka}
    # Shown only when no real trace could be had.
    example: {title: Example chat, logs: [resources/examples/chat.jsonl]}

tiers:
  scenarios:
    mooncake: {file: resources/scenarios/mooncake.yaml, source: mooncake}
    chat: {file: resources/scenarios/chat.yaml}
  # The prices are our assumptions, in dollars: rent for a GPU, and a purchase for memory.
  plans:
    mooncake:
      title: Mooncake chat on Llama-3.1-70B
      source: mooncake
      assumed_prices: true
      with:
        model: llama-3.1-70b
        gpus: [h100=2.50/h, h200=3.50/h]
        tiers: ["ddr=2TB,price=4/GB"]
        target_p99: 10 s
        target_tpot: 60 ms
    weka:
      title: 72 WEKA agent sessions on MiniMax-M2.5
      source: weka
      assumed_prices: true
      with:
        model: minimax-m2.5
        sessions: 72
        drop_past_context: true
        gpus: [h200=3.50/h]
        tp: [4, 8]
        dp: 1
        tiers: ["ddr=2TB,price=4/GB"]
        target_p99: 10 s
        target_tpot: 30 ms
