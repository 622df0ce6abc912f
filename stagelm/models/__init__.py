"""From a run, a folder or a hub name to a loaded model; and what a module trains, and how that is saved."""

from stagelm.models.backbone import Backbone
from stagelm.models.checksums import accept_changes
from stagelm.models.pretrained import Pretrained

__all__ = ["Backbone", "Pretrained", "accept_changes"]
