"""Probes read counters. They judge nothing."""
