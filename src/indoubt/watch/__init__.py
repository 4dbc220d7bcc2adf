"""Receipts of scheduled jobs, and the audit that turns their absence into a fact."""
