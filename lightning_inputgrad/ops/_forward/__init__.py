"""The engine that records a function once and carries derivatives forward through the record."""
