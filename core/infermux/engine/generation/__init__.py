"""The one generation loop, and the sources of its tokens."""
