"""What is known about each type of op, and the rules for which ops may be copied."""
