"""Gives several ranks the results of one process, or raises on all of them.

``sharding`` splits the loaders without padding, and ``logged_values`` merges the results. ``collectives`` guards the
calls that users make themselves. ``coordinator`` and ``failures`` see to it that no rank waits for one that has failed.
"""
