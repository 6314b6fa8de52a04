"""A config with its weights, and that network compiled for a device."""
