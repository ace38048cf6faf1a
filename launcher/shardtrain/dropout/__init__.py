"""Dropout whose masks are a function of the logical element, so that no layout changes them.

Whether an element is dropped follows from four things: the seed; its sample's place in the run; its site,
which is a block and the number of the call within it; and where it lies in the sample. In text that is a
position and a column, and for attention weights a head and the distance from the query to the key.

The built-in models call `keyed` and say what they drop. Any other model calls torch, whose functions get
`replacements` during its forward pass, and `guessing` tells from a tensor's shape what it holds.

Shapes: B rows of T positions; H heads; Q queries and K keys. A sample with no tokens has one position.
"""

from shardtrain.dropout.guessing import dropped_input
from shardtrain.dropout.keyed import attention, dropped_features, keys_attention
from shardtrain.dropout.masks import Masks
from shardtrain.dropout.scope import replaying

__all__ = ["Masks", "attention", "dropped_features", "dropped_input", "keys_attention", "replaying"]
