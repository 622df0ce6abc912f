"""How good a model's answers are, how sure that is, and a report that shows them."""
