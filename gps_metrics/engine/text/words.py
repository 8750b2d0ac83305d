from gps_metrics.engine.text import prompts  # MOVED

Word = prompts.SpacedWord  # MOVED
shares_a_token = prompts.shares_a_token  # MOVED
tokens_of_words = prompts.tokens_of_words  # MOVED
words_of = prompts.words_of  # MOVED
