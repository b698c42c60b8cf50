# An invented chat service, to copy and edit. The prices are placeholders. docs/sizing.md lists every key.
format: cachecliff.scenario
version: 1
model: llama-3.1-8b
gpu: h100
tiers:
  - kind: ddr
    capacity: 256 GB
    price: 4/GB
  - kind: storage
    capacity: 2 TB
    bandwidth: 28 GB/s
    price: 100/TB
workload:
  prompt_tokens: 8K
  output_tokens: 200
  arrival_rate: 4/s
  system_prompt:
    tokens: 1500
    reuse: 50%
    window: 1 h
  session:
    tokens: 6K
    reuse: 95%
    concurrency: 600
target:
  ttft: 180 ms
