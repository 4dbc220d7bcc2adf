"""The hooks in a Python worker: its clock, its imports, its functions and its frameworks."""
