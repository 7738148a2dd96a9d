title: Verifiers against each other
description: The paper's beam search in FlexAR-3B under each verifier, with every answer scored by all of them.
base:
  config: paper-beam
  world: flexar-3b
  prompts: geneval
  extra_verifiers:
    clip: clip
    image-reward: image-reward
    aesthetic: aesthetic
    cycle-reward: cycle-reward
    hpsv2: hpsv2
    pickscore: pickscore
    grounded: grounded
score_likelihood: true
grid:
  search by:
    no search: {verifier: clip, budget: 1}
    clip: {verifier: clip}
    image-reward: {verifier: image-reward}
    aesthetic: {verifier: aesthetic}
    cycle-reward: {verifier: cycle-reward}
    hpsv2: {verifier: hpsv2}
    pickscore: {verifier: pickscore}
    grounded: {verifier: grounded}
    likelihood: {verifier: likelihood}
    ensemble: {verifier: paper}
  seed: [0, 1, 2]
