"""Attention over a prefix tree."""

from stagelm.attention.mask import TreeMask
from stagelm.attention.methods import attend, attend_visible
from stagelm.attention.models import TREE_ATTENTION, NoTreeError, hidden_states, window_of

__all__ = ["TREE_ATTENTION", "NoTreeError", "TreeMask", "attend", "attend_visible", "hidden_states", "window_of"]
