"""Search agents and the command line."""
