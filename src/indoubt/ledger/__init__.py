"""Effects at most once, only with permission, and honest about doubt."""
