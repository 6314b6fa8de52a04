"""Other libraries' checkpoints, graphs and live models."""
