# `make bench ONLY=prune`: how listing and pruning grow with the number of checkpoints.

BENCH_SECTIONS += prune
BENCH_COMMAND_prune = scripts/s3-server $(BUILD)/bench/prune_scale
