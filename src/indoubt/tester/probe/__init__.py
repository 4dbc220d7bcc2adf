"""What runs inside the sandbox, in the agent's own interpreter. That may be older than ours, and need not have indoubt.

So: the standard library only, relative imports only, and nothing newer than Python 3.9.
"""
