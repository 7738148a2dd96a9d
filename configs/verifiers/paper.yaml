# The paper's ensemble: eight members of equal weight, compared by rank.
selection: rank
members:
  - clip
  - image-reward
  - aesthetic
  - cycle-reward
  - hpsv2
  - pickscore
  - likelihood
  - {name: grounded, required: false}  # As in the paper's code, it has no vote on a task without a GenEval record.
