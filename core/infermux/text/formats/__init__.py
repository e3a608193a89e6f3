"""How a model marks its thoughts and its tool calls, and where that knowledge comes from."""
