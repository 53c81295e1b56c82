# unit-lite with an implicit representation for each task. Any UniT config takes the same line.
_base_ = "../unit/unit-lite_coco.py"

model = dict(type="ImplicitUniT", align=dict(operator="add"), refine=dict(operator="multiply"))
