"""Records for element formats and block schemes."""
