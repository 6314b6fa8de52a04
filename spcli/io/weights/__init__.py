"""Files of named weights."""
