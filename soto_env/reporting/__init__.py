"""Runs and searches as tables, plots, pictures and an HTML page, and the findings of `soto check`."""
