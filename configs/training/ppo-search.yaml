# A policy that steers a search of budget 16.
method: ppo
env_id: SoTo/Search-v0
world: sprites
env:
  budget: 16
  frontier_size: 16
  schedule: [4, 8, 16]
num_envs: 32
steps: 102400
checkpoint_every: 25600
held_out: 64
ppo:
  n_steps: 50
  batch_size: 200
  learning_rate: 0.003
  gae_lambda: 0.95
