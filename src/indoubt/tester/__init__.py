"""`indoubt check`: runs an agent under faults, and records what happens."""
