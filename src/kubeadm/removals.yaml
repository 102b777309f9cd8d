# What Kubernetes stops accepting, by minor. Flags and gates are listed only for the minors that
# have no recorded list in accepted/. They come from release notes and source, and may be incomplete.
# Those of 1.38 come from the notes of its alpha releases.

flags:
  37:
    kube-controller-manager: [concurrent-service-syncs]
    kubelet: [application-metrics-count-limit, boot-id-file, container-hints, containerd, containerd-namespace,
      enable-load-reader, event-storage-age-limit, event-storage-event-limit, global-housekeeping-interval,
      log-cadvisor-usage, machine-id-file, storage-driver-buffer-duration, storage-driver-db, storage-driver-host,
      storage-driver-password, storage-driver-secure, storage-driver-table, storage-driver-user]

gates:
  37: [AnonymousAuthConfigurableEndpoints, AnyVolumeDataSource, APIServerTracing, AuthorizeNodeWithSelectors,
    AuthorizeWithSelectors, BtreeWatchCache, ConsistentListFromCache, GangScheduling, JobBackoffLimitPerIndex,
    JobPodReplacementPolicy, JobSuccessPolicy, LogarithmicScaleDown, OrderedNamespaceDeletion, PodLifecycleSleepAction,
    PodLifecycleSleepActionAllowZero, PreventStaticPodAPIReferences, RelaxedDNSSearchValidation,
    ResilientWatchCacheInitialization, RetryGenerateName, SchedulerQueueingHints, SidecarContainers,
    StreamingCollectionEncodingToJSON, StreamingCollectionEncodingToProtobuf, StructuredAuthenticationConfiguration,
    WorkloadAwarePreemption]
  38: [AggregatedDiscoveryRemoveBetaType, CRDValidationRatcheting, CustomResourceFieldSelectors,
    DynamicResourceAllocation, KubeletTracing, MatchLabelKeysInPodAffinity, PodSchedulingReadiness,
    SeparateTaintEvictionController, ServiceAccountTokenPodNodeInfo, WindowsHostNetwork]

lockedGates:
  37: {DeclarativeValidationTakeover: false, DisableCPUQuotaWithExclusiveCPUs: true, DRAExtendedResource: true,
    DRAPrioritizedList: true, DRAResourceClaimDeviceStatus: true, HostnameOverride: true,
    HPAConfigurableTolerance: true, InPlacePodVerticalScalingInitContainers: true, NodeDeclaredFeatures: true,
    PLEGOnDemandRelist: true, PodReadyToStartContainersCondition: true, RelaxedServiceNameValidation: true,
    WatchCacheInitializationPostStartHook: true}
  38: {DRADeviceTaintRules: true, DRADeviceTaints: true, EnvFiles: true, HPAGeneration: true,
    StrictIPCIDRValidation: true}

# The group versions that --runtime-config may no longer name.
unregisteredApis:
  37: [scheduling.k8s.io/v1alpha2]
  38: [apidiscovery.k8s.io/v2beta1]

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
