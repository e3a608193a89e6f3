"""The protocols: each module reads the parameters of a route, and writes its replies."""
