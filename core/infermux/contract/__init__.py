"""What the layers agree on: protocols, records and errors."""
