"""Tasks from named sets, benchmarks and users' files."""
