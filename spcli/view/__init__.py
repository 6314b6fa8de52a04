"""Showing clouds and results: in a window, or as a picture."""
