"""What a node is made of."""
