# Qwen3-Omni in bf16 on four 24 GB cards. Each holds a quarter of the thinker, and one other part.
# It has not been run on several cards: see docs/guides/gpus.md.
model: Qwen/Qwen3-Omni-30B-A3B-Instruct

stages:
  - stage_id: thinker  # the first card also holds its embeddings and encoders
    tensor_parallel_size: 4
    devices: "0,1,2,3"
  - stage_id: talker
    devices: "1"
  - stage_id: vocoder
    devices: "2"
  - stage_id: recognition
    devices: "3"
