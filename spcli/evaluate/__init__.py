"""Two labellings of the same points: `evaluate`, `compare --labels` and the error map."""
