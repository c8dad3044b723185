# `make bench ONLY="ranks prune"`: how the work grows with ranks, tensors and checkpoints.

BENCH_SECTIONS += ranks prune
BENCH_COMMAND_ranks = TMPDIR=/dev/shm $(BUILD)/bench/rank_scale
BENCH_COMMAND_prune = scripts/s3-server $(BUILD)/bench/prune_scale
