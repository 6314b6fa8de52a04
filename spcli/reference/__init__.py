"""The oracles that the engine is judged against."""
