# Your study. These keys are merged over cachecliff's default study, so only your changes belong here.
# Paths start from the study's folder. `null` removes an entry or a whole part, as in `residency: null`.

headroom:
  traces:
    mine:
      title: My traffic
      # Put your own files or folders here, outside logs/, which the run writes to.
      # Their paths and digests enter the receipts, and none of their content.
      logs: [resources/examples/chat.jsonl]

tiers:
  scenarios:
    mine:
      logs: [resources/examples/chat.jsonl]
      with:
        model: llama-3.1-8b
        gpu: h100

# To seal every experiment for your own GPU, give its name and L2 size, and remove the comment marks.
# With `measure: true` the run also measures them.
# residency:
#   devices:
#     my-gpu: {model: NVIDIA L4, l2_bytes: 50331648}
