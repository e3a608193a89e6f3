"""Runs chat templates within limits, and fits a chat to what a template takes."""
