"""From YAML to a flat list of layers."""
