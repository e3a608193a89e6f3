"""What the text routes share. Each protocol is a translation to one `TextRequest`."""
