"""Networks that act in the two envs, and the agents that run them."""
