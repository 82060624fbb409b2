"""Ends every rank with the real cause when one of them fails, where they would otherwise hang in a collective.

Start with the example in ``watchdog.py``. ``rank_sync.py`` is what the main thread calls, ``store.py`` holds the shared
keys, and ``diagnosis.py`` words the errors.
"""
