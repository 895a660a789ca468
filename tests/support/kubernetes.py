"""`make kubernetes`: the example's Job on a real API server and Job controller, on loopback.

There are no nodes, so this plays the kubelet: it ends pods with the statuses that launchers give.
It needs etcd, kube-apiserver, kube-controller-manager and kubectl on the PATH.
"""

import json
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import trustme
import yaml

from support import ROOT
from support.services import etcd_server, free_port, running, wait_until


def start_control_plane(stack, folder):
    """Returns kubectl as a function."""
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(folder / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "pem")
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "authority.pem"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": "token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    log = stack.enter_context((folder / "log").open("w"))

    def start(command):
        stack.enter_context(running(command.split(), cwd=folder, stdout=log, stderr=log))

    def kubectl(*words, text=None, check=True):
        command = ["kubectl", "--kubeconfig=config", "--cache-dir=cache", *words]
        done = subprocess.run(command, input=text, capture_output=True, cwd=folder, timeout=60)
        assert not (check and (done.returncode or done.stderr)), done.stderr
        return done.stdout

    etcd = stack.enter_context(etcd_server(folder)).replace("etcd", "http")
    start(
        f"kube-apiserver --etcd-servers={etcd} --bind-address=127.0.0.1 --secure-port={port} "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --token-auth-file=tokens "
        "--tls-cert-file=pem --tls-private-key-file=pem --service-account-issuer=test "
        "--service-account-key-file=pem --service-account-signing-key-file=pem "
        "--disable-admission-plugins=ServiceAccount --service-cluster-ip-range=10.0.0.0/24"
    )
    wait_until(lambda: kubectl("get", "--raw=/readyz", check=False) == b"ok", "the server", 120)
    start(
        "kube-controller-manager --kubeconfig=config --controllers=job,statefulset "
        "--secure-port=0 --leader-elect=false"
    )
    return kubectl


def check_job(kubectl):
    def get(*words):
        return json.loads(kubectl("get", *words, "-o=json"))

    def await_pods(count):
        def live():
            pods = get("pods", "-l=job-name=training")["items"]
            return [pod for pod in pods if pod["status"]["phase"] == "Pending"]

        wait_until(lambda: len(live()) == count, f"{count} pods")
        return [pod["metadata"] for pod in live()]

    def end(pod, code, *conditions):
        state = {"terminated": {"exitCode": code}}
        status = {
            "phase": "Failed" if code else "Succeeded",
            "conditions": [{"type": each, "status": "True"} for each in conditions],
            "containerStatuses": [{"name": "worker", "image": "", "state": state}],
        }
        patch = json.dumps({"status": status})
        kubectl("patch", "pod", pod["name"], "--subresource=status", "--type=merge", "-p", patch)

    documents = list(yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text()))
    documents[0]["spec"]["backoffLimit"] = 0  # So one counted failure would end the job.
    kubectl("apply", "--validate=strict", "-f-", text=yaml.safe_dump_all(documents).encode())
    first, second, _ = await_pods(3)
    uid = get("job", "training")["metadata"]["uid"]
    assert first["labels"]["batch.kubernetes.io/controller-uid"] == uid
    end(first, 143)
    end(second, 137, "DisruptionTarget")
    await_pods(3)
    kubectl("patch", "job", "training", "-p", '{"spec": {"parallelism": 4}}')
    for pod in await_pods(4):
        end(pod, 0)
    kubectl("wait", "--for=condition=Complete", "job/training")
    status = get("job", "training")["status"]
    assert (status["succeeded"], status.get("failed", 0)) == (4, 0), status
    assert get("pod", "training-store-0")
    print("The Job ignored two evictions, grew, and completed.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        check_job(start_control_plane(stack, Path(folder)))
