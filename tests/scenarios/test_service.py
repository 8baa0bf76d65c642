"""The lighthouse as operators and their programs see it."""

import json
import subprocess
from datetime import datetime

import pytest

from tests.support.cluster import BIN, wait_until
from tests.support.web import dashboard_of, fetch


def job_of(cluster):
    return json.loads(fetch(f"{dashboard_of(cluster.lighthouse)}/status")[1])["jobs"][0]


def test_the_status_tells_what_happened_and_who_is_slowest(cluster):
    a, b, c = cluster.start("a veto_once=1000000", "b delay_ms=150", "c")
    a.await_commit(2, contributors=3)
    assert cluster.convoy("kill", "c").stdout == "c was told to stop.\n"
    assert c.wait() == 24 and "an operator killed this replica" in c.log
    c = cluster.worker("c")
    wait_until(lambda: job_of(cluster)["counts"]["heal"] and job_of(cluster)["steps_per_second"], "a heal")
    job = job_of(cluster)
    kinds = [event["kind"] for event in job["events"] if event["kind"] not in ("quorum", "wait", "replay")]
    assert kinds == ["discard", "failure", "join", "heal"]
    assert job["slowest"] == "b" and 0 < job["steps_per_second"] < 15
    assert "b is slowest" in cluster.convoy("status").stdout
    cluster.finish(a, b, c)


def test_a_wait_is_explained_and_counts_as_lost_time(cluster):
    a, b = cluster.start("a", "b", min_replicas=2)
    a.await_commit()
    b.kill()
    wait_until(lambda: job_of(cluster)["lost_ms"] > 500, "lost time")
    assert job_of(cluster)["waiting_for"] == "2 replicas; 1 is here"
    b = cluster.worker("b", min_replicas=2)
    b.await_commit()
    lost = job_of(cluster)["lost_ms"]
    a.await_commit(a.last["step"] + 20)
    assert job_of(cluster)["lost_ms"] == lost


@pytest.mark.unsanitized
def test_promtool_accepts_the_metrics_whatever_the_names(cluster):
    name = 'ü "x\\" } 1 #'
    assert cluster.worker(name, "steps=1", job=name).wait() == 0
    cluster.worker(name, job=name).await_commit()
    status, text = fetch(f"{dashboard_of(cluster.lighthouse)}/metrics")
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, text=True, capture_output=True)
    assert status == 200 and checked.returncode == 0, checked.stderr
    assert text.count('convoy_job_replicas{convoy_job="ü \\"x\\\\\\" } 1 #",state="training"} 1\n') == 1


def test_logs_are_json_on_request(cluster):
    name = 'a "quoted" \\ name'
    lighthouse = cluster.spawn(
        "lighthouse",
        [BIN / "convoy", "lighthouse", "--log-json", "--bind", "127.0.0.1:0", "--http", "127.0.0.1:0"],
    )
    cluster.address = lighthouse.await_log(r'listening on ([^"]+)"')[1]
    worker = cluster.worker("a", "steps=1", "veto_once=1", job=name, log_format="JSON")
    assert worker.wait() == 0
    lighthouse.await_log("finished.*\n")
    records = [json.loads(line) for line in (lighthouse.log + worker.log).splitlines()]
    assert all(datetime.fromisoformat(record["time"]) and record["level"] for record in records)
    assert {f"job {name}: finished after 1 steps", "vetoing step 0: told to"} <= {
        record["message"] for record in records
    }


def test_a_trace_shows_the_steps_and_outlasts_a_kill(cluster):
    folder, name = cluster.folder / "new/traces", '../"b"'
    a, b = cluster.start("a", name, trace_dir=folder)
    b.await_commit(3)
    b.kill()
    a.await_commit(contributors=1)
    cluster.finish(a)
    cut, whole = (path.read_text() for path in sorted(folder.iterdir()))
    assert json.loads(cut + "]")[0]["args"]["name"] == f"{name}, rank 0"
    spans = [event for event in json.loads(whole) if event["ph"] == "X" and event["args"]["step"] == 2]
    assert {span["name"] for span in spans} >= {
        "next step",
        "compute",
        "commit",
        "vote",
        "all-reduce (mean) of f32[1000]",
    }
    assert next(span["dur"] for span in spans if span["name"] == "compute") >= 2000


def test_the_bytes_of_a_regroup_grow_in_proportion_to_the_replicas(cluster):
    loads = [
        cluster.spawn("load", [BIN / "load", "hold", 1, size, 0], lighthouse=cluster.address)
        for size in (10, 40)
    ]
    assert [load.wait() for load in loads] == [0, 0]
    small, large = (load.events[2]["bytes"] / size for load, size in zip(loads, (9, 39), strict=True))
    assert large < 1.1 * small


def test_flags_for_torchft_need_torchft(cluster):
    assert "--min_replicas is for stock torchft" in cluster.convoy("lighthouse", "--min_replicas", "2").stderr
    assert "cannot use TLS" in cluster.convoy("lighthouse", "--torchft", "--tls-cert", "x").stderr
