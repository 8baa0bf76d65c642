"""The files in deploy/, as far as they can be checked without the systems that they are for."""

import os
import re
import socket
import subprocess

import pytest
import yaml

from tests.support.cluster import BIN, BUILD, ROOT, environment

pytestmark = pytest.mark.unsanitized
DEPLOY = ROOT / "deploy"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_systemd_accepts_the_unit_and_rates_it_as_hardened(tmp_path):
    unit = tmp_path / "convoy-lighthouse.service"
    unit.write_text(
        (DEPLOY / unit.name)
        .read_text()
        .replace("/usr/local/bin", str(BIN))
        .replace("\n#L", "\nL")
        .replace("\n#E", "\nE")
    )
    assert run("systemd-analyze", "verify", unit) == ""
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


def test_the_manifests_fit_the_schemas_of_kubernetes():
    assert (
        run("kubernetes-validate", "--strict", *DEPLOY.glob("kubernetes/*.yaml")).count("passed for resource")
        == 3
    )


def test_a_preempted_pod_leaves_in_good_order_but_does_not_count_as_complete(cluster):
    (container,) = yaml.safe_load((DEPLOY / "kubernetes/job.yaml").read_text())["spec"]["template"]["spec"][
        "containers"
    ]
    pod = cluster.spawn(
        "pod", container["command"], lighthouse=cluster.address, PATH=f"{BIN}:{os.environ['PATH']}"
    )
    cluster.lighthouse.await_log("starts with")
    pod.popen.terminate()
    assert pod.wait() == 143 and "left the job" in pod.log


def test_compose_accepts_its_file():
    assert "target: example" in run(
        "docker-compose", "--file", DEPLOY / "compose.yaml", "config", env=environment(PYTHONPATH="")
    )


def test_the_image_installs_every_library_that_the_programs_need():
    named = re.findall(
        r"\b(?:lib[a-z][\w.+-]+|curl)\b", (DEPLOY / "Dockerfile").read_text().replace("/var/lib", "")
    )
    depends = run("apt-cache", "depends", "--recurse", "--important", "--installed", "apt", *named)
    needed = run("ldd", BIN / "convoy", BIN / "train-fashion", *BUILD.glob("lib/libconvoy-gloo.so"))
    for library in {
        os.path.realpath(path) for path in re.findall(r"=> (/\S+)", needed) if "libconvoy" not in path
    }:
        package = run("dpkg-query", "--search", "*" + library.removeprefix("/usr")).split(":")[0]
        assert f"\n{package}\n" in f"\n{depends}", library


def test_the_slurm_script_trains_with_a_stand_in_for_srun(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\nshift 4\n"$@" & "$@" && wait $!\n')
    (tmp_path / "srun").chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = tmp_path / "slurm.sh"
    script.write_text(
        (DEPLOY / "slurm.sh").read_text().replace('--bind "0.0.0.0', '--http 127.0.0.1:0 --bind "127.0.0.1')
    )
    variables = environment(
        PATH=f"{tmp_path}:{BIN}:{os.environ['PATH']}",
        SLURM_JOB_ID=7,
        SLURM_JOB_NUM_NODES=2,
        SLURMD_NODENAME="127.0.0.1",
        PORT=port,
    )
    assert "job slurm-7: step 0 starts with 2 replicas" in run("bash", script, "minimal", env=variables)


def test_the_alerts_are_valid_and_a_stall_raises_one(tmp_path):
    assert "5 rules found" in run("promtool", "check", "rules", DEPLOY / "alerts.yaml")
    series = {}
    for name, steps, state in (
        ("stuck", "5x30", "training"),
        ("well", "5+1x30", "training"),
        ("over", "5x30", "finished"),
    ):
        series[f'convoy_job_step{{convoy_job="{name}"}}'] = steps
        series[f'convoy_job_state{{convoy_job="{name}",state="{state}"}}'] = "1x30"
    alert = {
        "exp_labels": {"convoy_job": "stuck", "severity": "critical"},
        "exp_annotations": {"summary": "stuck has committed no step for 15 minutes."},
    }
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "alert_rule_test": [{"eval_time": "20m", "alertname": "ConvoyJobStalled", "exp_alerts": [alert]}],
    }
    (tmp_path / "case.yaml").write_text(
        yaml.dump({"rule_files": [str(DEPLOY / "alerts.yaml")], "tests": [case]})
    )
    run("promtool", "test", "rules", tmp_path / "case.yaml")
