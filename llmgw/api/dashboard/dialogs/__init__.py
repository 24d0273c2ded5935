"""The dialogs that need more than the declaration of their action."""
