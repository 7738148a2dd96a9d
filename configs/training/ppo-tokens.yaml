# A policy that picks tokens, and decodes once. Ending at 8 of the 16 tokens leaves room for its network at budget 1.
method: ppo
env_id: SoTo/Tokens-v0
world: sprites
env:
  num_candidates: 32
  schedule: [1, 2, 3, 4, 5, 6, 7, 8]
rollout_env:
  quality: {steps: 1, guidance: 1.0, apg: false}
grounding: 7600
num_envs: 128
steps: 307200
checkpoint_every: 20480
held_out: 200
ppo:
  n_steps: 8
  batch_size: 256
  n_epochs: 3
  learning_rate: 0.002
  gamma: 0.8
  gae_lambda: 0.7
  clip_range: 0.3
  ent_coef: 0.03
