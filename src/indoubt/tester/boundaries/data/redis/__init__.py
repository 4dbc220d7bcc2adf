"""A real Redis for each run, behind a proxy that holds each command until the engine lets it go."""
