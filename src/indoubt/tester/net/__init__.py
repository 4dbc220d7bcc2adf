"""Sockets and protocols, with no knowledge of faults."""
