custom_imports = dict(imports=["mmunified"])
default_scope = "mmdet"

# Ours are default hooks too, so that each can be set by name and custom_hooks is left to you.
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50),
    checkpoint=dict(type="BestAndLastCheckpointHook"),
    seeds=dict(type="SeededStepsHook"),
    fine_tune=dict(type="FineTuneHook"),
    sanity=dict(type="SanityHook"),
    curves=dict(type="CurvesHook"),
    graphs=dict(type="ReplayedStepsHook"),
    fast_test=dict(type="FastTestHook"),
    visualization=dict(type="DetVisualizationHook"),
)

env_cfg = dict(
    cudnn_benchmark=False,
    mp_cfg=dict(opencv_num_threads=0),
    dist_cfg=dict(backend="nccl"),
)
visualizer = dict(
    type="DetLocalVisualizer", vis_backends=[dict(type="LocalVisBackend")], name="visualizer"
)
log_processor = dict(type="LogProcessor", window_size=50, by_epoch=True)
log_level = "INFO"
load_from = None
resume = False
