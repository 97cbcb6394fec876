"""The book's methods, a folder for each family."""
