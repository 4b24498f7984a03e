"""The networks, and the model folder that stores them."""
