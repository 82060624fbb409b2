"""Helpers that know nothing of evaluation: containers, autograd graphs, seeding and patching."""
