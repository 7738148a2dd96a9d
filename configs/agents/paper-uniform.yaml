# The paper's training-free search. Under this prior, beam takes width 5, 1% of the vocabulary a beam and up to
# 32 steps of one token by itself. The budget is a ceiling that lets it run at that size: 99,840 candidates in FlexTok.
agent: beam
budget: 110000
env:
  prior: uniform
