"""The layer types."""
