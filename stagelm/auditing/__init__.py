"""What is wrong with a file's rows. Each check takes the rows and their embeddings, and gives findings."""
