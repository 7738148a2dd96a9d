"""The dynamics of search."""
