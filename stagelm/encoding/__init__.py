"""Between text and token ids: training and loading tokenizers, chat templates, and decoding."""
