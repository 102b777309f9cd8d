"""Real kubeadm clusters on one Linux machine, without Docker. See docs/lab.md."""
