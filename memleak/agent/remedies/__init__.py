"""Makes the usual changes that save memory to a program as it runs, and words the line that would."""
