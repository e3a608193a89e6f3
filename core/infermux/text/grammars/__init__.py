"""Writes, checks and compiles the grammars that hold a reply, in llguidance's terms."""
