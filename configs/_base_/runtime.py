custom_imports = dict(imports=['fgreg_plugin'])
default_scope = 'mmpretrain'
runner_type = 'FGRegRunner'
fast = dict(bf16=None)  # bf16 where the hardware has it; `fast = False` gives MMEngine's own loops

default_hooks = dict(
    logger=dict(type='LoggerHook', interval=100),
    # No `save_best`: validation runs on the test split, which must not choose the model.
    checkpoint=dict(type='CheckpointHook', interval=1, max_keep_ckpts=2),
    diagnostics=dict(type='DiagnosticsHook'),
)
env_cfg = dict(
    cudnn_benchmark=True,
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0),
    dist_cfg=dict(backend='nccl'),
)
visualizer = dict(type='UniversalVisualizer', vis_backends=[dict(type='LocalVisBackend')])
randomness = dict(seed=0, diff_rank_seed=True)
log_level = 'INFO'
load_from = None
resume = False

val_cfg = dict()
test_cfg = dict()
