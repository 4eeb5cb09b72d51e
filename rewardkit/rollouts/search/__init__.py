"""Search over the steps of a response: beam search and MCTS, and the trees that they grow."""
