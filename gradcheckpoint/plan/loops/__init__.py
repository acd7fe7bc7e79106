"""Plans for loops, whose gradients read the forward values from stacks."""
