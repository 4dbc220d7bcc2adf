"""A real PostgreSQL for each run, behind a proxy that holds each commit until the engine lets it go."""
