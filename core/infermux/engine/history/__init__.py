"""What a session holds, as raw text or as a chat, and how that is saved."""
