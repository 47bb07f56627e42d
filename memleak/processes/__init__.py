"""Starts, signals and ends the processes of a job. Nothing here knows of verdicts, or imports torch."""
