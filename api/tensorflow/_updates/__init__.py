"""How a distributed optimizer updates the weights."""
