"""Prepared queries: the passes that each kind takes, and their results."""
