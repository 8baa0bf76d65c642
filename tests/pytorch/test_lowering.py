import random
import re
import subprocess

from tests.support import schedules
from tests.support.cluster import BIN


def test_random_schedules_lower_as_they_do_in_the_installed_pytorch():
    chance = random.Random(0)
    for seed in range(100):
        ranks, microbatches, limit = chance.randint(1, 4), chance.randint(1, 5), chance.randint(1, 4)
        # Releases of PyTorch differ on how a compound counts toward the limit.
        rows = schedules.draw(seed, ranks, chance.randint(ranks, 12), microbatches, compounds=0)
        expected = schedules.lower_in_pytorch(schedules.parse_for_pytorch(rows), microbatches, limit)
        command = [BIN / "convoy", "schedule", "lower", "/dev/stdin", "--max-active-stages", str(limit)]
        ours = subprocess.check_output(command, input=schedules.as_csv(rows), text=True)
        assert ours == schedules.csv_from_pytorch(expected), seed
        waiting = re.sub(r"(\d+)REDUCE_GRAD", r"\g<0>,\1WAIT_REDUCE_GRAD", ours)
        subprocess.run(
            [BIN / "convoy", "schedule", "show", "/dev/stdin"], input=waiting, text=True, check=True
        )
