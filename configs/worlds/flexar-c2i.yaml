# A prompt is an ImageNet class, by name or index.
base: flexar-113m
options: {prior: EPFL-VILAB/FlexAR-1B-C2I}
prompts: ["1", "207", "340", "779", "954", "980"]  # Goldfish, golden retriever, zebra, school bus, banana, volcano.
max_rows: 128
env: {guidance: 1.5}
