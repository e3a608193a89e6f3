"""The thread that calls the runtime: its jobs, its scheduler and the KV caches."""
