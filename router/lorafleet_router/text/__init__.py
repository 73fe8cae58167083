"""Between text and tokens: chat templates, tokenising, detokenising and stop strings."""
