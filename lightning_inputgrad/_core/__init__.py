"""The state of a model and its batches during an evaluation, in plain torch."""
