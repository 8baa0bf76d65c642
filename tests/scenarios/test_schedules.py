import json
import random
import re
import subprocess

import pytest

from tests.support import schedules
from tests.support.cluster import BIN, ROOT

REFERENCES = ROOT.parent / "shared/data/schedules.json"
TWO = "0F0,0F1,0B0,0B1\n1F0,(1F1;1B0)OVERLAP_F_B,1I1,1W1\n"


def schedule(*arguments, text=""):
    data = text if isinstance(text, bytes) else text.encode()
    done = subprocess.run([BIN / "convoy", "schedule", *map(str, arguments)], input=data, capture_output=True)
    assert done.returncode in (0, 1), done.stderr
    return done.stdout.decode() if done.returncode == 0 else done.stderr.decode()


def lower(text, *options):
    return schedule("lower", "/dev/stdin", *options, text=text)


@pytest.mark.skipif(not REFERENCES.exists(), reason="PyTorch's reference schedules are not here")
def test_the_reference_cases_lower_and_generate_exactly():
    for case in json.loads(REFERENCES.read_text())["cases"]:
        active, expected = (
            ["--max-active-stages", case["max_active_stages"]],
            schedules.as_csv(case["lowered"]),
        )
        assert lower(schedules.as_csv(case["compute"]), *active) == expected
        assert re.sub(r",\d+(SEND|RECV|REDUCE)\w+|(?m:^)\d+RECV\w+,", "", expected) == schedules.as_csv(
            case["unshard_reshard"]
        )
        if case["schedule"] in ("Interleaved1F1B", "LoopedBFS"):
            shape = [
                word
                for name in ("ranks", "stages_per_rank", "microbatches")
                for word in (f"--{name.replace('_', '-')}", case[name])
            ]
            assert schedule("lower", case["schedule"], *shape, *active) == expected


@pytest.mark.parametrize("seed", range(4))
def test_random_schedules_keep_their_order_and_limit_and_read_back_as_sound(seed):
    chance = random.Random(seed)
    for _ in range(10):
        ranks, limit = chance.randint(1, 4), chance.randint(1, 4)
        rows = schedules.draw(chance.getrandbits(32), ranks, chance.randint(ranks, 12), chance.randint(1, 5))
        lowered = lower(schedules.as_csv(rows), "--max-active-stages", limit)
        assert [
            [cell for cell in row.split(",") if not re.search("SHARD|SEND|RECV|GRAD", cell)]
            for row in lowered.split()
        ] == rows
        # Reading it checks the states of stages, that transfers pair up in order, and that nothing deadlocks.
        peak = re.search(
            r"unsharded stages on a rank: (\d+)", shown := schedule("show", "/dev/stdin", text=lowered)
        )
        assert peak and int(peak[1]) <= limit + ("OVERLAP" in lowered), shown


def test_gpipe_and_1f1b_and_their_timelines():
    shape = ["--ranks", 2, "--microbatches", 3]
    assert schedule("show", "gpipe", *shape).splitlines()[:2] == [
        "rank 0   0F0 0F1 0F2 .   .   .   0B0==== 0B1==== 0B2====",
        "rank 1   .   1F0 1F1 1F2 1B0==== 1B1==== 1B2==== .   .  ",
    ]
    shown = schedule("show", "1F1B", *shape)
    assert (
        "rank 0   0F0 0F1 .   .   0B0==== 0F2 0B1==== .   0B2====" in shown and "Idle share: 25.0%" in shown
    )
    assert "one stage a rank" in schedule("show", "1F1B", *shape, "--stages-per-rank", 2)
    assert "must divide" in schedule("show", "Interleaved1F1B", "--ranks", 2, "--microbatches", 5)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TWO.replace("\n", "\r\n"),
        TWO.lower().replace("\n", "\r").rstrip(),
        "sep=;\n" + TWO.replace(",", ";").replace("(", '"(').replace("_B", '_B"') + ";;;\n",
        "\n,,\n" + TWO.replace(",", " ,,\u00a0").replace(";", "; ").replace("\n", ",,\n\n"),
        TWO.replace(",", "\t").encode("utf-16"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text):
    assert lower(text) == lower(TWO) and "0SEND_F1" in lower(TWO)


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "it has no actions"),
        (b"PK\3\4\0\0", "not text; save it as CSV"),
        ("rank,step\n" + TWO, '"rank" in row 1, column 1 is no action.*no headings'),
        (TWO.replace("0F1", "0F1junk"), '"0F1junk" in row 1, column 2 is no action'),
        (TWO.replace("0F1", "0F1 1"), '"0F1 1" in row 1, column 2 is no action'),
        (TWO.replace("0B1", "0B1,,0F1"), "0F1 in row 1, column 6 comes twice"),
        ("\n" + TWO.replace("1I1,1W1", "1W1,1I1"), "1W1 in row 3, column 3 comes before its I"),
        (TWO.replace("1W1", "1B1"), "1B1 in row 2, column 4 is a second backward pass"),
        (TWO.replace(",1W1", ""), "row 2 lacks 1W1"),
        (TWO.replace("1I1", "0I1"), "0I1 in row 2, column 3 is of a stage that row 1 has too"),
        ("1F0,1B0", "no row has stage 0"),
        ("0F999999999", "passes the limit"),
        (
            TWO.replace("0F1,0B0", "0B0,0F1"),
            "deadlock: 0B0 in row 1, column 2 waits for 1B0, and 1F1 in row 2, column 2 waits for 0F1",
        ),
        ("0F0,0B0,1F0,1B0", "deadlock: 0B0 in row 1, column 2 waits for 1B0"),
        ("0UNSHARD,0F0,0B0,0REDUCE_GRAD", "row 1 lacks 0RESHARD"),
        ("0UNSHARD,0F0,0RESHARD,0B0", "0B0 in row 1, column 4 needs an UNSHARD"),
        ("0UNSHARD,0F0,0B0,0REDUCE_GRAD,0RESHARD", "lowered already"),
    ],
)
def test_what_is_wrong_is_named(text, message):
    assert re.search(message, lower(text))


def test_receives_out_of_order_are_named():
    swapped = (
        lower("0F0,0F1,0B0,0B1\n1F0,1F1,1B0,1B1")
        .replace("1RECV_F1,", "")
        .replace("1RECV_F0", "1RECV_F1,1RECV_F0")
    )
    assert "0SEND_F0 in row 1, column 3 would be taken by 1RECV_F1" in schedule(
        "show", "/dev/stdin", text=swapped
    )
