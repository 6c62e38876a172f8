"""`python command.py EXTRA ARGUMENTS` is `regard ARGUMENTS` on a machine without PyTorch.

EXTRA is "none", or a backend to add: "zeros" is wrong, and "interrupt" stands for Ctrl-C.
"""

import sys

import numpy as np

import regard
from regard._cli import main


class Extra(regard.Backend):
    name = sys.argv[1]
    capabilities = regard.Capabilities(attn_types={"encoder"}, dtypes={"float32"})

    def attend(self, q, k, v, **options):
        if self.name == "interrupt":
            raise KeyboardInterrupt
        return np.zeros_like(q)


sys.modules["torch"] = None
if Extra.name != "none":
    regard.register_backend(Extra())
sys.exit(main(sys.argv[2:]))
