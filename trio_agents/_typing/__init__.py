"""Users' types: their JSON Schema, and strict conversion from a model's JSON."""
