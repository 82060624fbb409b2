"""Lightning adapters: the callback, the strategy mixin and what they attach to a Trainer."""
