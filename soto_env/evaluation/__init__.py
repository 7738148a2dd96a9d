"""Runs of any agent: their folders, resuming, workers, summaries and export."""
