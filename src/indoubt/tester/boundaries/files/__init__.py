"""The files of a worker, whatever its language. The system-call filter shows each change before it is made."""
