"""From a family's graph to a backend's operations: passes that rewrite it, and its replay with weights."""
