import os

# Both are read when TensorFlow loads. The default CPU allocator keeps no statistics.
os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

pytest_plugins = ["pytester", "tests.dependencies", "tests.fresh_process"]
