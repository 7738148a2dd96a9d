base: flexar-113m
options: {prior: EPFL-VILAB/FlexAR-382M-T2I}
max_rows: 256
