"""Rank coordination on ``torch.distributed``: meeting, sharding and merging. Knows nothing of the Trainer."""
