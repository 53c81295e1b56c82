"""YOLOR's implicit knowledge, for any detector."""

from mmunified.implicit.knowledge import ImplicitKnowledge
from mmunified.implicit.pointwise import ImplicitPointwise

__all__ = ["ImplicitKnowledge", "ImplicitPointwise"]
