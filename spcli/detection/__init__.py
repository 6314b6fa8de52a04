"""From a detector's maps to boxes: decoding, overlaps and non-maximum suppression."""
