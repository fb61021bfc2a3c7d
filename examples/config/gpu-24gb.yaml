# A cascade on one 24 GB card. It has run only with random weights, on a larger card with its memory capped.
device: cuda:0
asr: nvidia/parakeet-tdt-0.6b-v3
llm: Qwen/Qwen3-4B-Instruct-2507
tts: Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice
max_sessions: 32

stages:
  - stage_id: thinker
    gpu_memory_utilization: 0.5
    max_num_seqs: 32
  - stage_id: talker
    gpu_memory_utilization: 0.2
    max_num_seqs: 32
