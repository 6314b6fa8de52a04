"""Work on many files: finding them, reading them and naming their outputs."""
