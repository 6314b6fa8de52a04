"""The one scorer of classes, for `evaluate`, `compare --labels`, `view --truth` and training."""
