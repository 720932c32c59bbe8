"""Reading tables: checks, labels, and passes over blocks."""
