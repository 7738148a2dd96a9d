# The paper's ensemble: eight members of equal weight, compared by rank.
selection: rank
members: [clip, image-reward, aesthetic, cycle-reward, hpsv2, pickscore, likelihood, grounded]
