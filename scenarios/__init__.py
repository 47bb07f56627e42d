"""The built-in scenarios, written with the public API as a user would."""
