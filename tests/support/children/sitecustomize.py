"""Python imports this as each child process of the tests starts."""

import gc

# At the usual threshold, a fifth of ComfyUI's start-up goes on searching its imports for garbage.
gc.set_threshold(200_000)
