# A policy that picks tokens, and decodes once.
method: ppo
env_id: SoTo/Tokens-v0
world: sprites
env:
  num_candidates: 32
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
worlds:
  sprites:
    env: {schedule: [1, 2, 3, 4, 5, 6, 7, 8]}  # Ending at 8 of the 16 tokens leaves room for the network at budget 1.
    rollout_env:
      quality: {steps: 1, guidance: 1.0, apg: false}
  sprites-grid: {env: {schedule: linear}}  # Half a grid is half a picture.
  diffusers: {grounding: 0, held_out: 32}  # The uniform prior ties no token to any prompt.
