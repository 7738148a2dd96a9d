family: diffusers
options: {model: google/ddpm-cifar10-32, steps: 16, first_timestep: 800, spacing: 2}
verifier: clip
judge:
  classes: [airplane, car, bird, cat, deer, dog, frog, horse, ship, truck]
  colors: [red, yellow, green, blue, brown, black, white]
prompts: cifar-train
budget: 16
quality: {steps: 1, guidance: 1.0, apg: false}
micro_batch: 16
env:
  prior: uniform
  schedule: [5, 7, 9, 11, 13, 16]
agents:
  beam: {env: {schedule: [5, 7, 9, 11, 13, 16]}}
  lookahead: {lookahead: 2, env: {schedule: [5, 7, 9, 11, 13, 16]}}
  halving: {env: {schedule: [5, 7, 9, 11, 13, 16]}}
