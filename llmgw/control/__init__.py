"""What an operator can ask for: validate it, store the intent, record who asked."""
