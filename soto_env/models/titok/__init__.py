"""TiTok (Yu et al. 2024), and One-D-Piece (Miwa et al. 2025): the same network, trained to decode any prefix."""
