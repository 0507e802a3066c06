"""The `Loss` type, and the built-in losses, which are made as a user's are."""
