"""The measured side of a run of `fit`. torch is imported late, since a script may configure it first."""
