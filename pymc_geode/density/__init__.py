"""What both density models share: the basis, rows as it sees them, and predictions."""
