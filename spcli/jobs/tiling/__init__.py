"""Clouds that are too large for one run, cut into tiles that give the same bits."""
