"""The PyTorch side: layers, models, batches, optimizers, parallelism, the training loop and decoding."""

import logging
import os

# peft imports bitsandbytes, which on some CPUs would then fetch a kernel from the Hub, and warn if it gets none.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)
