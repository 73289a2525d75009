"""A real Kubernetes control plane and a stand-in kubelet, on which the Helm chart runs."""
