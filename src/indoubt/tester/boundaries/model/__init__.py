"""The model stand-in: a script, played with the habits of real models that break agents."""
