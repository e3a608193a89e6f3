"""The built-in families of encoders."""

from infermux.models.encoders.families import bert, modernbert, mpnet

FAMILIES = [family for file in (bert, modernbert, mpnet) for family in file.FAMILIES]
