"""Between text and tokens: tokenizers, chat templates, stop strings and streamers."""
