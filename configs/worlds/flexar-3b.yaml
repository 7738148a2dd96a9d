base: flexar-113m
options: {prior: EPFL-VILAB/FlexAR-3B-T2I}
max_rows: 64
published:  # From the authors' notebook 01_quickstart.ipynb. The missing spaces are theirs.
  prompt: >-
    A painting of a red house with exactly three windows,a tall pine tree on one side and a large leafy tree on the
    other,under a bright blue sky with fluffy white clouds.
  tokens: [34707, 21380, 1354, 36792, 41921, 58602, 38966, 63470]
