"""The methods that are added to the user's optimizer to make it distributed."""
