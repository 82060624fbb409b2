"""The engine that nests autograd. It takes any function."""
