"""Files of sparse tensors: our results, and other programs' dumps."""
