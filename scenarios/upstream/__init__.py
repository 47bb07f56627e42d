"""Scenarios that call the released libraries. Each is skipped when its library is missing."""
