# The critic of the `learned` agent. A world that has no entry under `worlds` gets a small first training.
method: value
rounds:
  - {tasks: 512, budget: 8, relabel: 3}
worlds:
  sprites:
    env: {temperature: 0.9}
    rounds:
      - {tasks: 8192, budget: 16}
    fitting: {steps: 10000}
    comparison: {prompts: 200}
  ddpm-cifar:
    rounds:
      - {tasks: 128, budget: 16}
    fitting: {rate: 0.003}
    comparison: {prompts: 16, budget: 4}
