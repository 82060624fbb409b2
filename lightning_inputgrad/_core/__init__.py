"""Plain torch: freezing, batches and private upstream names. Imports nothing from the layers above."""
