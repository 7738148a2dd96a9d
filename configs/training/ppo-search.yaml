# A policy that steers a search of budget 16.
method: ppo
env_id: SoTo/Search-v0
world: sprites
env:
  budget: 16
  frontier_size: 16
num_envs: 32
steps: 96000
checkpoint_every: 19200
held_out: 64
ppo:
  n_steps: 50
  batch_size: 200
  learning_rate: 0.003
  gae_lambda: 0.95
worlds:
  sprites: {env: {schedule: [4, 6, 8]}}
  sprites-grid: {env: {schedule: linear}}  # Half a grid is half a picture.
  diffusers: {held_out: 32}
