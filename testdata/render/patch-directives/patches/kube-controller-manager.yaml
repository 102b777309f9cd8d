spec:
  securityContext: null
  containers:
  - name: kube-controller-manager
    startupProbe: null
    resources:
      $patch: replace
      limits:
        memory: 512Mi
    volumeMounts:
    - mountPath: /usr/libexec/kubernetes/kubelet-plugins/volume/exec
      $patch: delete
  volumes:
  - name: flexvolume-dir
    $patch: delete
