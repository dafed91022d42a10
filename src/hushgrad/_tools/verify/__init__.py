"""`verify`: the private step's gradients on some examples, held against a loop over them."""

from hushgrad._tools.verify.check import verify
