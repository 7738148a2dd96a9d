# The network of the `learned` agent in sprites.
method: value
world: sprites
env: {temperature: 0.8}
network: {parts: 4}  # The world embeds each of a prompt's four phrases on its own.
fitting: {steps: 6000, rate: 0.006}
rounds:
  - {tasks: 8192, budget: 11}
  - {tasks: 4096, budget: 11, settings: {width: 1, children: 16, trust: 0.02, jitter: 0}}
