"""What an evaluation does to a model, its batches and the random generators, in one process."""
