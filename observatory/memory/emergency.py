"""Where a checkpoint goes that the script did not ask for. It overwrites none."""

import itertools
from pathlib import Path

from observatory.distributed import ranks
from observatory.engine.loop import TrainingLoop


def emergency_folder(loop: TrainingLoop, step: int) -> Path:
    usual = loop.checkpoints.folder(step)
    aside = (usual.parent / f"_emergency-{number}" / usual.name for number in itertools.count(1))
    free = next(folder for folder in itertools.chain([usual], aside) if not folder.exists())
    # A slower rank would find the folder that a quicker one has begun to write.
    return Path(ranks.agree(f"emergency/{loop.run.info.id}/{step}", str(free)))
