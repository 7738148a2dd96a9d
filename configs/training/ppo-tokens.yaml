# A policy that picks tokens, and decodes once.
method: ppo
env_id: SoTo/Tokens-v0
world: sprites
env:
  num_candidates: 24
  schedule: [1, 2, 3, 4, 5, 6, 7, 8]
rollout_env:
  quality: {steps: 1, guidance: 1.0, apg: false}
grounding: 8000
num_envs: 128
steps: 204800
checkpoint_every: 20480
ppo:
  n_steps: 8
  batch_size: 256
  n_epochs: 3
  learning_rate: 0.003
  gamma: 0.6
  gae_lambda: 0.7
