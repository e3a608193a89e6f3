"""A session's file: its format, and the conversion of a history to and from that."""
