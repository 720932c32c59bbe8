"""What fits return: summaries, checks and labelled results."""
