base: flexar-3b
options: {prior: EPFL-VILAB/GridAR-3B-T2I}
quality: {guidance: 5.0}
env: {schedule: linear}
published:
  tokens: [51716, 6593, 1075, 52315, 54369, 30414, 41132, 12832]
