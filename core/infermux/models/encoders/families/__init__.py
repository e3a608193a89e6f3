"""The built-in families of encoders."""

from infermux.models.encoders.families import bert, distilbert, modernbert, mpnet

FAMILIES = [family for file in (bert, distilbert, modernbert, mpnet) for family in file.FAMILIES]
