base: flexar-113m
options: {prior: EPFL-VILAB/FlexAR-1B-T2I}
max_rows: 128
