"""From files, or rows in memory, to conversations. Nothing here knows of Lightning, tokenizers or models."""
