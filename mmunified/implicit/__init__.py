"""YOLOR's implicit knowledge, for any detector."""

from mmunified.implicit.head import with_refinement
from mmunified.implicit.knowledge import ImplicitKnowledge
from mmunified.implicit.neck import with_alignment
from mmunified.implicit.pointwise import ImplicitPointwise

__all__ = ["ImplicitKnowledge", "ImplicitPointwise", "with_alignment", "with_refinement"]
