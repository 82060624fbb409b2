"""Giving several ranks the results of one process."""
