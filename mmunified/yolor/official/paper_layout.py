"""Our network as the paper branch lays it out: 42 numbered blocks, the last being the head."""

from mmunified.yolor.variants import Variant

HEAD = "model.41"


def paper_prefixes(variant: Variant) -> dict[str, str]:
    """The official name of each of our modules and vectors."""
    prefixes = {"backbone.stem.1": "model.1"}

    def block(name: str, number: int, members: dict[str, str] | None = None) -> None:
        prefixes[name] = f"model.{number}"
        for ours, theirs in (members or {}).items():
            prefixes[f"{name}.{ours}"] = f"model.{number}.{theirs}"

    def cross_stage(fuse: str, bottlenecks: int) -> dict[str, str]:
        members = {"entry": "cv1", "bypass": "cv2", "joint.bn": "bn", "fuse": fuse}
        for j in range(bottlenecks):
            members |= {f"main.{j}.pointwise": f"m.{j}.cv1", f"main.{j}.spatial": f"m.{j}.cv2"}
        return members

    down = {"entry": "cv1", "strided": "cv2", "pooled": "cv3"}
    for stage, depth in enumerate(variant.depths):
        block(f"backbone.stages.{stage}.0", 2 + 2 * stage, down)
        block(f"backbone.stages.{stage}.1", 3 + 2 * stage, cross_stage("cv4", depth))
    around_pools = {"main.0": "cv3", "main.1": "cv4", "main.3": "cv5", "main.4": "cv6"}
    block("neck.spp", 12, cross_stage("cv7", 0) | around_pools)
    merge = cross_stage("cv3", variant.neck_depth)
    for level in range(3):
        block(f"neck.reduce.{level}", 23 - 5 * level)
        block(f"neck.lateral.{level}", 25 - 5 * level)
        block(f"neck.top_down.{level}", 27 - 5 * level, merge)
        block(f"neck.down.{level}", 29 + 4 * level, down)
        block(f"neck.bottom_up.{level}", 31 + 4 * level, merge)
    for level in range(4):
        block(f"neck.expand.{level}", 28 + 4 * level)
        predictor = f"bbox_head.predictors.{level}"
        prefixes[f"{predictor}.conv"] = f"{HEAD}.m.{level}"
        prefixes[f"{predictor}.align.model.prior"] = f"{HEAD}.ia.{level}.implicit"
        prefixes[f"{predictor}.refine.model.prior"] = f"{HEAD}.im.{level}.implicit"
    return prefixes
