"""What a model family is written with: a config to read, and a network to describe."""
