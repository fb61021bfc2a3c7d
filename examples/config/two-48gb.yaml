# Qwen3-Omni in bf16 on two 48 GB cards. Each holds half of the thinker.
# It has not been run on several cards: see docs/guides/gpus.md.
model: Qwen/Qwen3-Omni-30B-A3B-Instruct

stages:
  - stage_id: thinker  # the first card also holds its embeddings and encoders
    tensor_parallel_size: 2
    devices: "0,1"
  - stage_id: talker  # and with it the vocoder
    devices: "1"
