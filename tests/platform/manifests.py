"""Load the Kubernetes manifests."""

import subprocess
from pathlib import Path

import yaml

BASE = Path(__file__).parents[2] / "kubernetes"


def build_manifests(directory=BASE):
    """Return the resources that `kubectl apply -k` would apply from `directory`."""
    return list(yaml.safe_load_all(subprocess.check_output(["kustomize", "build", directory])))


def get_service_container():
    deployment = yaml.safe_load((BASE / "deployment.yaml").read_text())
    return deployment["spec"]["template"]["spec"]["containers"][0]
