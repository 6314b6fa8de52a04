"""Point cloud formats, one module for each."""
