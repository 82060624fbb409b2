"""Keeping a rank from waiting in vain: meetings in the store, and a watchdog that spreads failures."""
