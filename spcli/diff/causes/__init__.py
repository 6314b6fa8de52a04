"""Why values differ. A cause is named only if correcting for it removes the difference."""
