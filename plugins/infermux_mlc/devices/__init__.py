"""Finds the devices, and makes a model ready to run on one."""
