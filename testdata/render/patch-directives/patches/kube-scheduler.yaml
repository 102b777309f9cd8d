spec:
  containers:
  - name: kube-scheduler
    command: [kube-scheduler, --config=/etc/kubernetes/scheduler/config.yaml]
    livenessProbe:
      $patch: delete
    volumeMounts:
    - $patch: replace
    - name: config
      mountPath: /etc/kubernetes/scheduler
  volumes:
  - $patch: replace
  - name: config
    hostPath:
      path: /etc/kubernetes/scheduler
