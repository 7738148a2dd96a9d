# The critic of the `learned` agent. A world that has no entry under `worlds` gets a small first training.
method: value
rounds:
  - {tasks: 512, budget: 8, relabel: 3}
fitting: {batch: 64}
worlds:
  sprites:
    env: {temperature: 0.9}
    rounds:  # One flow step ranks images as well as four do.
      - {tasks: 3800, budget: 24, settings: {env: {quality: {steps: 1}}}}
    network: {horizon: 9}  # Later tokens draw the backdrop.
    fitting: {steps: 6000, batch: 256, rate: 0.006}
    comparison: {prompts: 200}
  sprites-grid: {network: {horizon: null}}
  flexar: {network: {horizon: 32}}
  gridar-3b: {network: {horizon: null}}
  ddpm-cifar:
    rounds:
      - {tasks: 768, budget: 16}
    network: {hidden: 256}
    fitting: {steps: 6000, batch: 512, rate: 0.003}
    comparison: {prompts: 16, budget: 4}
