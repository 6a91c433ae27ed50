"""Other libraries. Each is an extra, imported only when asked for."""

from marl.config.settings import Config
from marl.errors import require_extra


def require_extras(config: Config) -> None:
    if config.backend == "machin":
        require_extra("machin", "--backend machin", "machin", "moviepy")
    if config.cluster is not None:
        require_extra("ray", "--cluster", "ray")
    if config.wandb is not None:
        require_extra("wandb", "--wandb", "wandb")
