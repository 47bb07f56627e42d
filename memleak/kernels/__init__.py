"""Reference implementations of upstream faults and fixes. They know nothing of the harness."""
