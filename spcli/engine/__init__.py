"""A config bound to an input, and the engine that runs it."""
