"""From a cloud as it was read to a network's input."""
