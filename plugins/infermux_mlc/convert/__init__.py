"""From a checkpoint to an MLC folder."""
