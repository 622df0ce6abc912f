"""All that depends on a pretrained model's architecture, for training and inference alike."""
