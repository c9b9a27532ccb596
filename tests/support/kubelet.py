"""Runs the pods of rendered manifests in a sandbox, as Kubernetes documents that it would."""

import re

from support.pool import wait_until
from support.sandbox import output


class Pod:
    """The one pod of a Deployment or DaemonSet, with its own address and its volumes mounted."""

    def __init__(self, host, workload, secrets=None):
        """`secrets` has a folder for each Secret's name."""
        self._host, self._secrets = host, secrets
        self.labels = workload["spec"]["template"]["metadata"]["labels"]
        self._spec = workload["spec"]["template"]["spec"]
        [self.container] = self._spec["containers"]
        self._sandbox = host.pod()
        self.address = self._sandbox.address
        volumes = {volume["name"]: volume for volume in self._spec.get("volumes", ())}
        for mount in self.container.get("volumeMounts", ()):
            source = self._prepare_volume(volumes[mount["name"]])
            self._sandbox.bind(source, mount["mountPath"], mount.get("readOnly", False))

    def start(self):
        for container in self._spec.get("initContainers", ()):
            assert all(m in self.container["volumeMounts"] for m in container["volumeMounts"])
            output(*self._command(container, container["command"]))
        words = ["kvpool", *self.container["args"]]  # The image's entry point.
        self._process = self._sandbox.start(self._command(self.container, words))

    def stop(self):
        self._process.terminate()
        assert self._process.wait(self._spec.get("terminationGracePeriodSeconds", 30)) == 0

    def exec(self, *words):
        """Runs a command in the container, and returns its output."""
        return output(*self._command(self.container, words))

    def passes(self, probe):
        """Returns whether the HTTP probe of this name, such as "readinessProbe", succeeds now."""
        assert self._process.poll() is None, "the container ended"
        get = self.container[probe]["httpGet"]
        return self._host.get(f"{self.address}:{self.port(get['port'])}", get["path"]) == 200

    def wait_until_ready(self):
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            wait_until(lambda probe=probe: self.passes(probe), 60)

    def port(self, name):
        return next(p["containerPort"] for p in self.container["ports"] if p["name"] == name)

    def _prepare_volume(self, volume):
        """Makes the volume's folder on the host, and returns its path."""
        path = volume.get("hostPath", {}).get("path", f"/run/{self.address}-{volume['name']}")
        self._host.shell(f"mkdir -p {path}")
        if "emptyDir" in volume:
            self._host.shell(f"chmod 777 {path}")
        if secret := volume.get("secret"):
            self._host.shell(f"""
                cp {self._secrets[secret["secretName"]]}/* {path}
                chgrp {self._spec["securityContext"]["fsGroup"]} {path}/*
                chmod {secret["defaultMode"]:o} {path}/*
            """)
        return path

    def _command(self, container, words):
        fields = {"status.podIP": self.address, "spec.nodeName": "host-1"}
        env = {"KVPOOL_TIMEOUT_S": "20"} | {  # For commands, on a slow host.
            item["name"]: item.get("value") or fields[item["valueFrom"]["fieldRef"]["fieldPath"]]
            for item in container.get("env", ())
        }
        own, shared = container.get("securityContext", {}), self._spec.get("securityContext", {})
        return self._sandbox.command(
            [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in words],
            # Where a manifest leaves the user to its image, the least privileged one.
            user=own.get("runAsUser", 65534),
            groups=[own.get("runAsGroup", 65534), *shared.get("supplementalGroups", ())],
            capabilities=own.get("capabilities", {}).get("add", ()),
            env=env,
        )


def route_services(host, manifests, pods):
    """Points each Service's name at the one pod that it selects."""
    for service in (manifest for manifest in manifests if manifest["kind"] == "Service"):
        [pod] = [pod for pod in pods if service["spec"]["selector"].items() <= pod.labels.items()]
        assert all(pod.port(p["targetPort"]) == p["port"] for p in service["spec"]["ports"])
        host.name(pod.address, "{name}.{namespace}.svc".format(**service["metadata"]))
