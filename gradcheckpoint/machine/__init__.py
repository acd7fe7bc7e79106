"""What a runtime does with a graph, and what that costs."""
