//! Where kubeadm and kubewinch keep their files on a node.

pub const KUBERNETES: &str = "/etc/kubernetes";
pub const MANIFESTS: &str = "/etc/kubernetes/manifests";
pub const PKI: &str = "/etc/kubernetes/pki";
pub const ADMIN_CONF: &str = "/etc/kubernetes/admin.conf";
pub const KUBELET_CONF: &str = "/etc/kubernetes/kubelet.conf";
pub const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
pub const KUBELET_INSTANCE_CONFIG: &str = "/var/lib/kubelet/instance-config.yaml";
pub const KUBELET_FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";

pub const STATE: &str = "/var/lib/kubewinch";
pub const JOURNAL: &str = "/var/lib/kubewinch/journal.json";
pub const RECORDS: &str = "/var/lib/kubewinch/records";
pub const BACKUPS: &str = "/var/lib/kubewinch/backups";
pub const LOCK: &str = "/run/kubewinch.lock";
