"""From settings to an engine: config, plugins and the choice among them."""
