family: diffusers
options: {model: google/ddpm-cifar10-32, steps: 16, first_timestep: 800, spacing: 2}
verifier: clip
judge:
  classes: [airplane, car, bird, cat, deer, dog, frog, horse, ship, truck]
  colors: [red, yellow, green, blue, brown, black, white]
prompts: cifar-train
budget: 24
quality: {steps: 1, guidance: 1.0, apg: false}
micro_batch: 16
env:
  prior: uniform
  # The first four prefixes say little about the final score, and the last steps change little.
  schedule: [5, 6, 7, 8, 9, 10, 11, 12, 13, 16]
# Chosen on cifar-train, at a budget of 16.
agents:
  beam: {ratio: 8}
  lookahead: {lookahead: 1, env: {schedule: [5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 16]}}
  halving: {ratio: 8, env: {schedule: [5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 16]}}
