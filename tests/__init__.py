import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the command does; tests run side by side
