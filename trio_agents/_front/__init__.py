"""What users call: `Agent`, its streams and its services."""
