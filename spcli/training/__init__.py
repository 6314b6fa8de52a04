"""Training a config on labelled clouds."""
