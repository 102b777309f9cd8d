mod api; mod error; mod host; mod kubeadm; mod model; mod pki; mod yaml;
