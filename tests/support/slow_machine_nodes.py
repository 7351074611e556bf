"""A pack for the page's server. Its node stands in for a slow link, slow staging and other nodes' work."""

import sys
import time

MB = 1e6


class SlowMachine:
    """The rates hold until the node runs again. 0 is as fast as the machine is."""

    RETURN_TYPES, FUNCTION, CATEGORY = ("LATENT",), "slow_down", "testing"
    rates = {"link": 0, "staging": 0}  # noqa: RUF012
    is_installed = False

    @classmethod
    def INPUT_TYPES(cls):
        numbers = dict.fromkeys(("link", "staging", "pause"), ("INT", {"default": 0}))
        return {"required": {"latent": ("LATENT",), **numbers}}

    @classmethod
    def IS_CHANGED(cls, **_):
        return time.time()

    def slow_down(self, latent, link, staging, pause):
        if not SlowMachine.is_installed:
            SlowMachine.is_installed = True
            self._slow(_core("backends.cpu"), "_move", "link", lambda _, pieces: sum(d.numel() for _, d in pieces))
            self._slow(_core("ram.stager").Stager, "send", "staging", lambda _, source, *__: source.nbytes)
        self.rates.update(link=link * MB, staging=staging * MB)
        time.sleep(pause)
        return (latent,)

    def _slow(self, owner, name, rate, nbytes):
        original = getattr(owner, name)

        def slowed(*args):
            if self.rates[rate]:
                time.sleep(nbytes(*args) / self.rates[rate])
            return original(*args)

        setattr(owner, name, slowed)


def _core(name):
    return next(module for key, module in [*sys.modules.items()] if key.endswith(f"offload_core.{name}"))


NODE_CLASS_MAPPINGS = {"SlowMachine": SlowMachine}
