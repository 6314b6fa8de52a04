"""From a YAML config to a graph of layers, and the weights that go with it."""
