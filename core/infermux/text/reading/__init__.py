"""Tells the reasoning, the answer and the tool calls of a reply apart, as it is written."""
