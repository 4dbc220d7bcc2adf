"""Adapters that tell an agent's model, in plain words, what the ledger decided about a tool's effect."""
