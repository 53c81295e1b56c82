"""Lets ``default_hooks.NAME=None`` turn off any default hook, and not only MMEngine's own."""

from mmengine.runner import Runner

_STOCK_NAMES = ("runtime_info", "timer", "sampler_seed", "logger", "param_scheduler", "checkpoint")
_stock_register = Runner.register_default_hooks


def _register(runner: Runner, hooks: dict | None = None) -> None:
    wanted = {name: hook for name, hook in (hooks or {}).items() if hook or name in _STOCK_NAMES}
    _stock_register(runner, wanted)


Runner.register_default_hooks = _register
