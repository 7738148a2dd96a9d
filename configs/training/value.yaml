# The network of the `learned` agent in sprites.
method: value
world: sprites
network: {parts: 4}  # The world embeds each of a prompt's four phrases on its own.
rounds:
  - {tasks: 4096, budget: 16}
  - {tasks: 4096, budget: 8}
