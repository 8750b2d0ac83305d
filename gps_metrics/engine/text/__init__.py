"""From a pair's text to its tokens, its positions, and which tokens of two prompts match."""
