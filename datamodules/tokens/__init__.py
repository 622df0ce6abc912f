"""From rows to examples: which tokens bear loss, the token cache, and the account of what was left out."""
