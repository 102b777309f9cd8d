# What Kubernetes stops accepting, by minor. Flags and gates are listed only for the minors that
# have no recorded list in accepted/. They come from release notes, and may be incomplete.

flags:
  35:
    kubelet: [pod-infra-container-image]
  37:
    kube-controller-manager: [concurrent-service-syncs]
    kubelet: [application-metrics-count-limit, boot-id-file, container-hints, containerd, containerd-namespace,
      enable-load-reader, event-storage-age-limit, event-storage-event-limit, global-housekeeping-interval,
      log-cadvisor-usage, machine-id-file, storage-driver-buffer-duration, storage-driver-db, storage-driver-host,
      storage-driver-password, storage-driver-secure, storage-driver-table, storage-driver-user]

gates:
  35: [ComponentSLIs, SizeMemoryBackedVolumes, StrictCostEnforcementForVAP, StrictCostEnforcementForWebhooks,
    UserNamespacesPodSecurityStandards]
  36: [CSIMigrationPortworx, HonorPVReclaimPolicy, InTreePluginPortworxUnregister,
    WatchFromStorageWithoutResourceVersion]
  37: [AnyVolumeDataSource, APIServerTracing, BtreeWatchCache, ConsistentListFromCache, GangScheduling,
    OrderedNamespaceDeletion, PreventStaticPodAPIReferences, RelaxedDNSSearchValidation,
    ResilientWatchCacheInitialization, RetryGenerateName, SidecarContainers, StreamingCollectionEncodingToJSON,
    StreamingCollectionEncodingToProtobuf, WorkloadAwarePreemption]

# `kinds` maps each kind to its resource. Objects are listed through `successor`.
apis:
  - minor: 32
    apiVersion: flowcontrol.apiserver.k8s.io/v1beta3
    successor: v1
    kinds: {FlowSchema: flowschemas, PriorityLevelConfiguration: prioritylevelconfigurations}
  - minor: 33
    apiVersion: authentication.k8s.io/v1beta1
    kinds: {SelfSubjectReview: selfsubjectreviews}
  - minor: 34
    apiVersion: admissionregistration.k8s.io/v1beta1
    successor: v1
    kinds:
      ValidatingAdmissionPolicy: validatingadmissionpolicies
      ValidatingAdmissionPolicyBinding: validatingadmissionpolicybindings
  - minor: 37
    apiVersion: networking.k8s.io/v1beta1
    successor: v1
    kinds: {IPAddress: ipaddresses, ServiceCIDR: servicecidrs}
  - minor: 37
    apiVersion: storage.k8s.io/v1beta1
    successor: v1
    kinds: {VolumeAttributesClass: volumeattributesclasses}
