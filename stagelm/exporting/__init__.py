"""Hand a trained model on, in a form that needs none of our code."""
