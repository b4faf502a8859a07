"""MuZero replay: whole games in, unrolled targets out, in process or over gRPC."""
