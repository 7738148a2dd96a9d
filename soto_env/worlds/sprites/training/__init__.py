"""Trains every model of the bundled worlds from scratch."""
