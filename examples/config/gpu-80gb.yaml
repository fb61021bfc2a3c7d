# Qwen3-Omni on one 80 GB card. Its caches take the memory that the weights leave.
model: Qwen/Qwen3-Omni-30B-A3B-Instruct
device: cuda:0
max_sessions: 96

stages:
  - stage_id: thinker
    max_num_seqs: 64
    default_sampling_params: {temperature: 0.4, top_p: 0.9}
  - stage_id: talker
    max_num_seqs: 128
    default_sampling_params: {temperature: 0.9, top_k: 50, repetition_penalty: 1.05}
