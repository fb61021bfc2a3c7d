# Qwen3-TTS for 256 streams at once, on one 80 GB card.
model: Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice
device: cuda:0
max_requests: 256

stages:
  - stage_id: talker
    max_num_seqs: 256
    gpu_memory_utilization: 0.4
