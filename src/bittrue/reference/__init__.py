"""The specification: exact, slow and short. It shares the records with the kernels, and no code."""
