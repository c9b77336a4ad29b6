"""The C++ kernels of services/worker/csrc. Importing a module here needs them built."""
