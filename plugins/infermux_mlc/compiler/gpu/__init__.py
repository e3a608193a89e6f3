"""GPU kernels: plain descriptions that TVM's rules schedule, and TVM's own paged attention."""
