"""Where a session's tokens come from: a decoder, or a runtime that gives only text."""
