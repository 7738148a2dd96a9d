"""Search guided by a value network, which predicts the final score from the tokens and the prompt."""
