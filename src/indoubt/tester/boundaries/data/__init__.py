"""What an agent keeps in SQLite, PostgreSQL and Redis, and which of its changes there are effects."""
