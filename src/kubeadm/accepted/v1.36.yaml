# Written by scripts/record-settings. Do not edit.
version: v1.36.3
flags:
  kube-apiserver: [
    admission-control, admission-control-config-file, advertise-address, aggregator-reject-forwarding-redirect,
    allow-metric-labels, allow-metric-labels-manifest, allow-privileged, anonymous-auth, api-audiences, apiserver-count,
    audit-log-batch-buffer-size, audit-log-batch-max-size, audit-log-batch-max-wait, audit-log-batch-throttle-burst,
    audit-log-batch-throttle-enable, audit-log-batch-throttle-qps, audit-log-compress, audit-log-format,
    audit-log-maxage, audit-log-maxbackup, audit-log-maxsize, audit-log-mode, audit-log-path,
    audit-log-truncate-enabled, audit-log-truncate-max-batch-size, audit-log-truncate-max-event-size, audit-log-version,
    audit-policy-file, audit-webhook-batch-buffer-size, audit-webhook-batch-initial-backoff,
    audit-webhook-batch-max-size, audit-webhook-batch-max-wait, audit-webhook-batch-throttle-burst,
    audit-webhook-batch-throttle-enable, audit-webhook-batch-throttle-qps, audit-webhook-config-file,
    audit-webhook-initial-backoff, audit-webhook-mode, audit-webhook-truncate-enabled,
    audit-webhook-truncate-max-batch-size, audit-webhook-truncate-max-event-size, audit-webhook-version,
    authentication-config, authentication-token-webhook-cache-ttl, authentication-token-webhook-config-file,
    authentication-token-webhook-version, authorization-config, authorization-mode, authorization-policy-file,
    authorization-webhook-cache-authorized-ttl, authorization-webhook-cache-unauthorized-ttl,
    authorization-webhook-config-file, authorization-webhook-version, bind-address, cert-dir, client-ca-file,
    contention-profiling, coordinated-leadership-lease-duration, coordinated-leadership-renew-deadline,
    coordinated-leadership-retry-period, cors-allowed-origins, debug-socket-path, default-not-ready-toleration-seconds,
    default-unreachable-toleration-seconds, default-watch-cache-size, delete-collection-workers,
    disable-admission-plugins, disable-http2-serving, disabled-metrics, egress-selector-config-file, emulated-version,
    emulation-forward-compatible, enable-admission-plugins, enable-aggregator-routing, enable-bootstrap-token-auth,
    enable-garbage-collector, enable-logs-handler, enable-priority-and-fairness, encryption-provider-config,
    encryption-provider-config-automatic-reload, endpoint-reconciler-type, etcd-cafile, etcd-certfile,
    etcd-compaction-interval, etcd-count-metric-poll-period, etcd-db-metric-poll-interval, etcd-healthcheck-timeout,
    etcd-keyfile, etcd-prefix, etcd-readycheck-timeout, etcd-servers, etcd-servers-overrides, event-ttl,
    external-hostname, feature-gates, goaway-chance, h, help, http2-max-streams-per-connection,
    kubelet-certificate-authority, kubelet-client-certificate, kubelet-client-key, kubelet-port,
    kubelet-preferred-address-types, kubelet-read-only-port, kubelet-timeout, kubernetes-service-node-port,
    lease-reuse-duration-seconds, livez-grace-period, log-flush-frequency, log-json-info-buffer-size,
    log-json-split-stream, log-text-info-buffer-size, log-text-split-stream, logging-format,
    max-connection-bytes-per-sec, max-mutating-requests-inflight, max-requests-inflight, min-compatibility-version,
    min-request-timeout, oidc-ca-file, oidc-client-id, oidc-groups-claim, oidc-groups-prefix, oidc-issuer-url,
    oidc-required-claim, oidc-signing-algs, oidc-username-claim, oidc-username-prefix, peer-advertise-ip,
    peer-advertise-port, peer-ca-file, permit-address-sharing, permit-port-sharing, profiling, proxy-client-cert-file,
    proxy-client-key-file, request-timeout, requestheader-allowed-names, requestheader-client-ca-file,
    requestheader-extra-headers-prefix, requestheader-group-headers, requestheader-uid-headers,
    requestheader-username-headers, runtime-config, runtime-config-emulation-forward-compatible, secure-port,
    service-account-extend-token-expiration, service-account-issuer, service-account-jwks-uri, service-account-key-file,
    service-account-lookup, service-account-max-token-expiration, service-account-signing-endpoint,
    service-account-signing-key-file, service-cluster-ip-range, service-node-port-range,
    show-hidden-metrics-for-version, shutdown-delay-duration, shutdown-send-retry-after,
    shutdown-watch-termination-grace-period, storage-backend, storage-initialization-timeout, storage-media-type,
    strict-transport-security-directives, tls-cert-file, tls-cipher-suites, tls-curve-preferences, tls-min-version,
    tls-private-key-file, tls-sni-cert-key, token-auth-file, tracing-config-file, v, version, vmodule, watch-cache,
    watch-cache-sizes]
  kube-controller-manager: [
    allocate-node-cidrs, allow-metric-labels, allow-metric-labels-manifest, allow-untagged-cloud,
    attach-detach-reconcile-sync-period, authentication-kubeconfig, authentication-skip-lookup,
    authentication-token-webhook-cache-ttl, authentication-tolerate-lookup-failure, authorization-always-allow-paths,
    authorization-kubeconfig, authorization-webhook-cache-authorized-ttl, authorization-webhook-cache-unauthorized-ttl,
    bind-address, cert-dir, cidr-allocator-type, client-ca-file, cloud-config, cloud-provider, cluster-cidr,
    cluster-name, cluster-signing-cert-file, cluster-signing-duration, cluster-signing-key-file,
    cluster-signing-kube-apiserver-client-cert-file, cluster-signing-kube-apiserver-client-key-file,
    cluster-signing-kubelet-client-cert-file, cluster-signing-kubelet-client-key-file,
    cluster-signing-kubelet-serving-cert-file, cluster-signing-kubelet-serving-key-file,
    cluster-signing-legacy-unknown-cert-file, cluster-signing-legacy-unknown-key-file, concurrent-cron-job-syncs,
    concurrent-daemonset-syncs, concurrent-deployment-syncs, concurrent-device-taint-eviction-syncs,
    concurrent-endpoint-syncs, concurrent-ephemeralvolume-syncs, concurrent-gc-syncs,
    concurrent-horizontal-pod-autoscaler-syncs, concurrent-job-syncs, concurrent-namespace-syncs, concurrent-rc-syncs,
    concurrent-replicaset-syncs, concurrent-resource-quota-syncs, concurrent-resourceclaim-syncs,
    concurrent-service-endpoint-syncs, concurrent-service-syncs, concurrent-serviceaccount-token-syncs,
    concurrent-statefulset-syncs, concurrent-ttl-after-finished-syncs,
    concurrent-validating-admission-policy-status-syncs, configure-cloud-routes, contention-profiling,
    controller-shutdown-timeout, controller-start-interval, controllers, disable-attach-detach-reconcile-sync,
    disable-force-detach-on-timeout, disable-http2-serving, disabled-metrics, emulated-version,
    enable-dynamic-provisioning, enable-garbage-collector, enable-hostpath-provisioner, enable-leader-migration,
    endpoint-updates-batch-period, endpointslice-updates-batch-period, external-cloud-volume-plugin, feature-gates,
    flex-volume-plugin-dir, h, help, horizontal-pod-autoscaler-cpu-initialization-period,
    horizontal-pod-autoscaler-downscale-stabilization, horizontal-pod-autoscaler-initial-readiness-delay,
    horizontal-pod-autoscaler-sync-period, horizontal-pod-autoscaler-tolerance, http2-max-streams-per-connection,
    kube-api-burst, kube-api-content-type, kube-api-qps, kubeconfig, large-cluster-size-threshold, leader-elect,
    leader-elect-lease-duration, leader-elect-renew-deadline, leader-elect-resource-lock, leader-elect-resource-name,
    leader-elect-resource-namespace, leader-elect-retry-period, leader-migration-config,
    legacy-service-account-token-clean-up-period, log-flush-frequency, log-json-info-buffer-size, log-json-split-stream,
    log-text-info-buffer-size, log-text-split-stream, logging-format, master, max-endpoints-per-slice,
    min-compatibility-version, min-resync-period, mirroring-concurrent-service-endpoint-syncs,
    mirroring-endpointslice-updates-batch-period, mirroring-max-endpoints-per-subset, namespace-sync-period,
    node-cidr-mask-size, node-cidr-mask-size-ipv4, node-cidr-mask-size-ipv6, node-eviction-rate,
    node-monitor-grace-period, node-monitor-period, node-startup-grace-period, node-sync-period, permit-address-sharing,
    permit-port-sharing, profiling, pv-recycler-increment-timeout-nfs, pv-recycler-minimum-timeout-hostpath,
    pv-recycler-minimum-timeout-nfs, pv-recycler-pod-template-filepath-hostpath, pv-recycler-pod-template-filepath-nfs,
    pv-recycler-timeout-increment-hostpath, pvclaimbinder-sync-period, requestheader-allowed-names,
    requestheader-client-ca-file, requestheader-extra-headers-prefix, requestheader-group-headers,
    requestheader-uid-headers, requestheader-username-headers, resource-quota-sync-period, root-ca-file,
    route-reconciliation-period, secondary-node-eviction-rate, secure-port, service-account-private-key-file,
    service-cluster-ip-range, show-hidden-metrics-for-version, terminated-pod-gc-threshold, tls-cert-file,
    tls-cipher-suites, tls-curve-preferences, tls-min-version, tls-private-key-file, tls-sni-cert-key,
    unhealthy-zone-threshold, use-service-account-credentials, v, version, vmodule]
  kube-scheduler: [
    allow-metric-labels, allow-metric-labels-manifest, authentication-kubeconfig, authentication-skip-lookup,
    authentication-token-webhook-cache-ttl, authentication-tolerate-lookup-failure, authorization-always-allow-paths,
    authorization-kubeconfig, authorization-webhook-cache-authorized-ttl, authorization-webhook-cache-unauthorized-ttl,
    bind-address, cert-dir, client-ca-file, config, contention-profiling, disable-http2-serving, disabled-metrics,
    emulated-version, feature-gates, h, help, http2-max-streams-per-connection, kube-api-burst, kube-api-content-type,
    kube-api-qps, kubeconfig, leader-elect, leader-elect-lease-duration, leader-elect-renew-deadline,
    leader-elect-resource-lock, leader-elect-resource-name, leader-elect-resource-namespace, leader-elect-retry-period,
    log-flush-frequency, log-json-info-buffer-size, log-json-split-stream, log-text-info-buffer-size,
    log-text-split-stream, logging-format, master, min-compatibility-version, permit-address-sharing,
    permit-port-sharing, pod-max-in-unschedulable-pods-duration, profiling, requestheader-allowed-names,
    requestheader-client-ca-file, requestheader-extra-headers-prefix, requestheader-group-headers,
    requestheader-uid-headers, requestheader-username-headers, secure-port, show-hidden-metrics-for-version,
    tls-cert-file, tls-cipher-suites, tls-curve-preferences, tls-min-version, tls-private-key-file, tls-sni-cert-key, v,
    version, vmodule, write-config-to]
  kubelet: [
    address, allowed-unsafe-sysctls, anonymous-auth, application-metrics-count-limit, authentication-token-webhook,
    authentication-token-webhook-cache-ttl, authorization-mode, authorization-webhook-cache-authorized-ttl,
    authorization-webhook-cache-unauthorized-ttl, boot-id-file, bootstrap-kubeconfig, cert-dir, cgroup-driver,
    cgroup-root, cgroups-per-qos, client-ca-file, cloud-provider, cluster-dns, cluster-domain, config, config-dir,
    container-hints, container-log-max-files, container-log-max-size, container-runtime-endpoint, containerd,
    containerd-namespace, contention-profiling, cpu-cfs-quota, cpu-cfs-quota-period, cpu-manager-policy,
    cpu-manager-policy-options, cpu-manager-reconcile-period, enable-controller-attach-detach,
    enable-debugging-handlers, enable-load-reader, enable-server, enforce-node-allocatable, event-burst, event-qps,
    event-storage-age-limit, event-storage-event-limit, eviction-hard, eviction-max-pod-grace-period,
    eviction-minimum-reclaim, eviction-pressure-transition-period, eviction-soft, eviction-soft-grace-period,
    exit-on-lock-contention, experimental-allocatable-ignore-eviction, experimental-mounter-path, fail-cgroupv1,
    fail-swap-on, feature-gates, file-check-frequency, global-housekeeping-interval, h, hairpin-mode,
    healthz-bind-address, healthz-port, help, hostname-override, housekeeping-interval, http-check-frequency,
    image-credential-provider-bin-dir, image-credential-provider-config, image-gc-high-threshold,
    image-gc-low-threshold, image-service-endpoint, kernel-memcg-notification, kube-api-burst, kube-api-content-type,
    kube-api-qps, kube-reserved, kube-reserved-cgroup, kubeconfig, kubelet-cgroups, local-storage-capacity-isolation,
    lock-file, log-cadvisor-usage, log-flush-frequency, log-json-info-buffer-size, log-json-split-stream,
    log-text-info-buffer-size, log-text-split-stream, logging-format, machine-id-file, make-iptables-util-chains,
    manifest-url, manifest-url-header, max-open-files, max-pods, maximum-dead-containers,
    maximum-dead-containers-per-container, memory-manager-policy, minimum-container-ttl-duration,
    minimum-image-ttl-duration, node-ip, node-labels, node-status-max-images, node-status-update-frequency,
    oom-score-adj, pod-cidr, pod-manifest-path, pod-max-pids, pods-per-core, port, protect-kernel-defaults, provider-id,
    qos-reserved, read-only-port, register-node, register-with-taints, registry-burst, registry-qps, reserved-cpus,
    reserved-memory, resolv-conf, root-dir, rotate-certificates, rotate-server-certificates, runonce, runtime-cgroups,
    runtime-request-timeout, seccomp-default, serialize-image-pulls, storage-driver-buffer-duration, storage-driver-db,
    storage-driver-host, storage-driver-password, storage-driver-secure, storage-driver-table, storage-driver-user,
    streaming-connection-idle-timeout, sync-frequency, system-cgroups, system-reserved, system-reserved-cgroup,
    tls-cert-file, tls-cipher-suites, tls-min-version, tls-private-key-file, topology-manager-policy,
    topology-manager-policy-options, topology-manager-scope, v, version, vmodule, volume-plugin-dir,
    volume-stats-agg-period]
  kube-proxy: [
    bind-address, bind-address-hard-fail, boot-id-file, cleanup, cluster-cidr, config, config-sync-period,
    conntrack-max-per-core, conntrack-min, conntrack-tcp-be-liberal, conntrack-tcp-timeout-close-wait,
    conntrack-tcp-timeout-established, conntrack-udp-timeout, conntrack-udp-timeout-stream, detect-local-mode,
    feature-gates, h, healthz-bind-address, healthz-port, help, hostname-override, init-only,
    iptables-localhost-nodeports, iptables-masquerade-bit, iptables-min-sync-period, iptables-sync-period,
    ipvs-exclude-cidrs, ipvs-min-sync-period, ipvs-scheduler, ipvs-strict-arp, ipvs-sync-period, ipvs-tcp-timeout,
    ipvs-tcpfin-timeout, ipvs-udp-timeout, kube-api-burst, kube-api-content-type, kube-api-qps, kubeconfig,
    log-flush-frequency, log-json-info-buffer-size, log-json-split-stream, log-text-info-buffer-size,
    log-text-split-stream, logging-format, machine-id-file, masquerade-all, master, metrics-bind-address, metrics-port,
    nodeport-addresses, oom-score-adj, pod-bridge-interface, pod-interface-name-prefix, profiling, proxy-mode,
    show-hidden-metrics-for-version, v, version, vmodule, write-config-to]
gates: [
  APIResponseCompression, APIServerIdentity, APIServingWithRoutine, AllAlpha, AllBeta, AllowDNSOnlyNodeCSR,
  AllowInsecureKubeletCertificateSigningRequests, AllowParsingUserUIDFromCertAuth, AllowServiceExternalIPs,
  AllowUnsafeMalformedObjectDeletion, AtomicFIFO, AuthorizePodWebsocketUpgradeCreatePermission, CBORServingAndStorage,
  CPUManagerPolicyAlphaOptions, CPUManagerPolicyBetaOptions, CRDObservedGenerationTracking, CRIListStreaming,
  CSIVolumeHealth, ChangeContainerStatusOnKubeletRestart, ClearingNominatedNodeNameAfterBinding, ClientsAllowCARotation,
  ClientsAllowCBOR, ClientsAllowTLSCacheGC, ClientsPreferCBOR, CloudControllerManagerWatchBasedRoutesReconciliation,
  CloudControllerManagerWebhook, ClusterTrustBundle, ClusterTrustBundleProjection, ComponentFlagz, ComponentStatusz,
  ConcurrentWatchObjectDecode, ConstrainedImpersonation, ContainerCheckpoint, ContainerRestartRules,
  ContainerStopSignals, ContextualLogging, ControllerManagerReleaseLeaderElectionLockOnExit, CoordinatedLeaderElection,
  CrossNamespaceVolumeDataSource, CustomCPUCFSQuotaPeriod, DRAConsumableCapacity, DRADeviceBindingConditions,
  DRADeviceTaintRules, DRADeviceTaints, DRAExtendedResource, DRAListTypeAttributes, DRANodeAllocatableResources,
  DRAPartitionableDevices, DRAPrioritizedList, DRAResourceClaimDeviceStatus,
  DRAResourceClaimGranularStatusAuthorization, DRAResourcePoolStatus, DRASchedulerFilterTimeout,
  DRAWorkloadResourceClaims, DeclarativeValidationBeta, DeclarativeValidationTakeover,
  DeploymentReplicaSetTerminatingReplicas, DetectCacheInconsistency, DisableCPUQuotaWithExclusiveCPUs, EnvFiles,
  EventedPLEG, ExtendWebSocketsToKubelet, GangScheduling, GenericWorkload, GracefulNodeShutdown,
  GracefulNodeShutdownBasedOnPodPriority, HPAConfigurableTolerance, HPAScaleToZero, HostnameOverride,
  ImageVolumeWithDigest, InOrderInformersBatchProcess, InPlacePodLevelResourcesVerticalScaling,
  InPlacePodVerticalScalingExclusiveCPUs, InPlacePodVerticalScalingExclusiveMemory,
  InPlacePodVerticalScalingInitContainers, InformerResourceVersion, KMSv1, KubeletCrashLoopBackOffMax,
  KubeletEnsureSecretPulledImages, KubeletInUserNamespace, KubeletPodResourcesListUseActivePods,
  KubeletRegistrationGetOnExistsOnly, KubeletSeparateDiskGC, KubeletServiceAccountTokenForCredentialProviders,
  ListFromCacheSnapshot, LocalStorageCapacityIsolationFSQuotaMonitoring, LoggingAlphaOptions, LoggingBetaOptions,
  ManifestBasedAdmissionControlConfig, MatchLabelKeysInPodTopologySpread,
  MatchLabelKeysInPodTopologySpreadSelectorMerge, MaxUnavailableStatefulSet, MemoryQoS, MutablePVNodeAffinity,
  MutablePodResourcesForSuspendedJobs, MutableSchedulingDirectivesForSuspendedJobs, MutatingAdmissionPolicy,
  NativeHistograms, NodeDeclaredFeatures, NominatedNodeNameForExpectation, OpenAPIEnums, OpportunisticBatching,
  PLEGOnDemandRelist, PersistentVolumeClaimUnusedSinceTime, PodAndContainerStatsFromCRI, PodCertificateRequest,
  PodDeletionCost, PodLevelResourceManagers, PodLevelResources, PodLogsQuerySplitStreams,
  PodReadyToStartContainersCondition, PodTopologyLabelsAdmission, PodsAPI, PortForwardWebsockets,
  PreventStaticPodAPIReferences, QOSReserved, ReduceDefaultCrashLoopBackOffDecay, RelaxedServiceNameValidation,
  ReloadKubeletClientCAFile, ReloadKubeletServerCertificateFile, RemoteRequestHeaderUID, ResourceHealthStatus,
  ResourceHealthStatusMessage, RestartAllContainersOnContainerExits, RotateKubeletServerCertificate,
  RuntimeClassInImageCriApi, SELinuxMount, SchedulerAsyncAPICalls, SchedulerAsyncPreemption, SchedulerPopFromBackoffQ,
  ServiceAccountNodeAudienceRestriction, ServiceCIDRStatusFieldWiping, ShardedListAndWatch, SizeBasedListCostEstimate,
  StaleControllerConsistencyDaemonSet, StaleControllerConsistencyJob, StaleControllerConsistencyReplicaSet,
  StaleControllerConsistencyStatefulSet, StatefulSetSemanticRevisionComparison, StorageCapacityScoring,
  StorageNamespaceIndex, StorageVersionAPI, StorageVersionHash, StorageVersionMigrator, StrictIPCIDRValidation,
  StructuredAuthenticationConfigurationEgressSelector, StructuredAuthenticationConfigurationJWKSMetrics,
  TaintTolerationComparisonOperators, TokenRequestServiceAccountUIDValidation, TopologyAwareWorkloadScheduling,
  TopologyManagerPolicyAlphaOptions, TopologyManagerPolicyBetaOptions, TranslateStreamCloseWebsocketRequests,
  UnauthenticatedHTTP2DOSMitigation, UnknownVersionInteroperabilityProxy, UnlockWhileProcessingFIFO,
  UserNamespacesHostNetworkSupport, VolumeLimitScaling, WatchCacheInitializationPostStartHook, WatchList,
  WatchListClient, WindowsCPUAndMemoryAffinity, WindowsGracefulNodeShutdown, WindowsHostNetwork,
  WorkloadAwarePreemption, WorkloadWithJob]
lockedGates: {
  APIServerTracing: true, AggregatedDiscoveryRemoveBetaType: true, AllowOverwriteTerminationGracePeriodSeconds: false,
  AnonymousAuthConfigurableEndpoints: true, AnyVolumeDataSource: true, AuthorizeNodeWithSelectors: true,
  AuthorizeWithSelectors: true, BtreeWatchCache: true, CPUManagerPolicyOptions: true, CRDValidationRatcheting: true,
  CSIServiceAccountTokenSecrets: true, ConsistentListFromCache: true, CustomResourceFieldSelectors: true,
  DRAAdminAccess: true, DeclarativeValidation: true, DisableAllocatorDualWrite: true, DisableNodeKubeProxyVersion: true,
  DynamicResourceAllocation: true, ExecProbeTimeout: true, ExternalServiceAccountTokenSigner: true,
  GitRepoVolumeDriver: false, ImageMaximumGCAge: true, ImageVolume: true, InOrderInformers: true,
  InPlacePodVerticalScaling: true, JobBackoffLimitPerIndex: true, JobManagedBy: true, JobPodReplacementPolicy: true,
  JobSuccessPolicy: true, KubeletCgroupDriverFromCRI: true, KubeletFineGrainedAuthz: true, KubeletPSI: true,
  KubeletPodResourcesDynamicResources: true, KubeletPodResourcesGet: true, KubeletTracing: true,
  LogarithmicScaleDown: true, MatchLabelKeysInPodAffinity: true, MultiCIDRServiceAllocator: true,
  MutableCSINodeAllocatableCount: true, NFTablesProxyMode: true, NodeInclusionPolicyInPodTopologySpread: true,
  NodeLogQuery: true, NodeSwap: true, OrderedNamespaceDeletion: true, PodLifecycleSleepAction: true,
  PodLifecycleSleepActionAllowZero: true, PodObservedGenerationTracking: true, PodSchedulingReadiness: true,
  PreferSameTrafficDistribution: true, ProcMountType: true, RecoverVolumeExpansionFailure: true,
  RecursiveReadOnlyMounts: true, RelaxedDNSSearchValidation: true, RelaxedEnvironmentVariableValidation: true,
  ResilientWatchCacheInitialization: true, RetryGenerateName: true, SELinuxChangePolicy: true,
  SELinuxMountReadWriteOncePod: true, SchedulerQueueingHints: true, SeparateCacheWatchRPC: false,
  SeparateTaintEvictionController: true, ServiceAccountTokenJTI: true, ServiceAccountTokenNodeBinding: true,
  ServiceAccountTokenNodeBindingValidation: true, ServiceAccountTokenPodNodeInfo: true, SidecarContainers: true,
  StreamingCollectionEncodingToJSON: true, StreamingCollectionEncodingToProtobuf: true,
  StructuredAuthenticationConfiguration: true, SupplementalGroupsPolicy: true, SystemdWatchdog: true,
  TopologyManagerPolicyOptions: true, UserNamespacesSupport: true, VolumeAttributesClass: true, WinDSR: true,
  WinOverlay: true}
gateDependencies:
  APIServerIdentity: {stage: BETA, default: true}
  AtomicFIFO: {stage: BETA, default: true}
  ClusterTrustBundle: {stage: BETA, default: false}
  ClusterTrustBundleProjection: {stage: BETA, default: false, needs: [ClusterTrustBundle]}
  ContainerRestartRules: {stage: BETA, default: true}
  DRADeviceBindingConditions: {stage: BETA, default: true, needs: [DRAResourceClaimDeviceStatus]}
  DRADeviceTaintRules: {stage: BETA, default: false, needs: [DRADeviceTaints]}
  DRADeviceTaints: {stage: BETA, default: true}
  DRAResourceClaimDeviceStatus: {stage: BETA, default: true}
  DRAResourceClaimGranularStatusAuthorization: {stage: BETA, default: true, needs: [DRAResourceClaimDeviceStatus]}
  DRAWorkloadResourceClaims: {stage: ALPHA, default: false, needs: [GenericWorkload]}
  ExtendWebSocketsToKubelet: {stage: BETA, default: true, needs: [NodeDeclaredFeatures]}
  GangScheduling: {stage: ALPHA, default: false, needs: [GenericWorkload]}
  GenericWorkload: {stage: ALPHA, default: false}
  GracefulNodeShutdown: {stage: BETA, default: true}
  GracefulNodeShutdownBasedOnPodPriority: {stage: BETA, default: true, needs: [GracefulNodeShutdown]}
  InPlacePodLevelResourcesVerticalScaling: {stage: BETA, default: true, needs: [NodeDeclaredFeatures, PodLevelResources]}
  InPlacePodVerticalScalingInitContainers: {stage: BETA, default: true, needs: [NodeDeclaredFeatures]}
  MatchLabelKeysInPodTopologySpread: {stage: BETA, default: true}
  MatchLabelKeysInPodTopologySpreadSelectorMerge: {stage: BETA, default: true, needs: [MatchLabelKeysInPodTopologySpread]}
  NodeDeclaredFeatures: {stage: BETA, default: true}
  PodLevelResourceManagers: {stage: ALPHA, default: false, needs: [PodLevelResources]}
  PodLevelResources: {stage: BETA, default: true}
  ResourceHealthStatus: {stage: BETA, default: true}
  ResourceHealthStatusMessage: {stage: BETA, default: true, needs: [ResourceHealthStatus]}
  RestartAllContainersOnContainerExits: {stage: BETA, default: true, needs: [ContainerRestartRules, NodeDeclaredFeatures]}
  StaleControllerConsistencyDaemonSet: {stage: BETA, default: true, needs: [AtomicFIFO]}
  StaleControllerConsistencyJob: {stage: BETA, default: true, needs: [AtomicFIFO]}
  StaleControllerConsistencyReplicaSet: {stage: BETA, default: true, needs: [AtomicFIFO]}
  StaleControllerConsistencyStatefulSet: {stage: BETA, default: true, needs: [AtomicFIFO]}
  StorageVersionAPI: {stage: ALPHA, default: false, needs: [APIServerIdentity]}
  TopologyAwareWorkloadScheduling: {stage: ALPHA, default: false, needs: [GenericWorkload]}
  UnknownVersionInteroperabilityProxy: {stage: BETA, default: true, needs: [APIServerIdentity]}
  UserNamespacesHostNetworkSupport: {stage: ALPHA, default: false, needs: [NodeDeclaredFeatures]}
  WindowsGracefulNodeShutdown: {stage: BETA, default: true, needs: [GracefulNodeShutdown]}
  WorkloadAwarePreemption: {stage: ALPHA, default: false, needs: [GangScheduling]}
  WorkloadWithJob: {stage: ALPHA, default: false, needs: [GenericWorkload]}
admissionPlugins: [
  AlwaysAdmit, AlwaysDeny, AlwaysPullImages, CertificateApproval, CertificateSigning, CertificateSubjectRestriction,
  ClusterTrustBundleAttest, DefaultIngressClass, DefaultStorageClass, DefaultTolerationSeconds, DenyServiceExternalIPs,
  EventRateLimit, ExtendedResourceToleration, ImagePolicyWebhook, JobValidation, LimitPodHardAntiAffinityTopology,
  LimitRanger, MutatingAdmissionPolicy, MutatingAdmissionWebhook, NamespaceAutoProvision, NamespaceExists,
  NamespaceLifecycle, NodeDeclaredFeatureValidator, NodeRestriction, OwnerReferencesPermissionEnforcement,
  PersistentVolumeClaimResize, PodGroupProtection, PodGroupWorkloadExists, PodNodeSelector, PodResizeValidator,
  PodSecurity, PodTolerationRestriction, PodTopologyLabels, Priority, ResourceQuota, RuntimeClass, ServiceAccount,
  StorageObjectInUseProtection, TaintNodesByCondition, ValidatingAdmissionPolicy, ValidatingAdmissionWebhook]
kubeletFields: [
  address, allowedUnsafeSysctls, apiVersion, authentication, authorization, cgroupDriver, cgroupRoot, cgroupsPerQOS,
  clusterDNS, clusterDomain, configMapAndSecretChangeDetectionStrategy, containerLogMaxFiles, containerLogMaxSize,
  containerLogMaxWorkers, containerLogMonitorInterval, containerRuntimeEndpoint, contentType, cpuCFSQuota,
  cpuCFSQuotaPeriod, cpuManagerPolicy, cpuManagerPolicyOptions, cpuManagerReconcilePeriod, crashLoopBackOff,
  enableContentionProfiling, enableControllerAttachDetach, enableDebugFlagsHandler, enableDebuggingHandlers,
  enableProfilingHandler, enableServer, enableSystemLogHandler, enableSystemLogQuery, enforceNodeAllocatable,
  eventBurst, eventRecordQPS, evictionHard, evictionMaxPodGracePeriod, evictionMinimumReclaim,
  evictionPressureTransitionPeriod, evictionSoft, evictionSoftGracePeriod, failCgroupV1, failSwapOn, featureGates,
  fileCheckFrequency, hairpinMode, healthzBindAddress, healthzPort, httpCheckFrequency, imageGCHighThresholdPercent,
  imageGCLowThresholdPercent, imageMaximumGCAge, imageMinimumGCAge, imagePullCredentialsVerificationPolicy,
  imageServiceEndpoint, iptablesDropBit, iptablesMasqueradeBit, kernelMemcgNotification, kind, kubeAPIBurst, kubeAPIQPS,
  kubeReserved, kubeReservedCgroup, kubeletCgroups, localStorageCapacityIsolation, logging, makeIPTablesUtilChains,
  maxOpenFiles, maxParallelImagePulls, maxPods, memoryManagerPolicy, memoryReservationPolicy, memorySwap,
  memoryThrottlingFactor, mergeDefaultEvictionSettings, nodeLeaseDurationSeconds, nodeStatusMaxImages,
  nodeStatusReportFrequency, nodeStatusUpdateFrequency, oomScoreAdj, podCIDR, podLogsDir, podPidsLimit, podsPerCore,
  port, preloadedImagesVerificationAllowlist, protectKernelDefaults, providerID, qosReserved, readOnlyPort,
  registerNode, registerWithTaints, registryBurst, registryPullQPS, reservedMemory, reservedSystemCPUs, resolvConf,
  rotateCertificates, runOnce, runtimeRequestTimeout, seccompDefault, serializeImagePulls, serverTLSBootstrap,
  showHiddenMetricsForVersion, shutdownGracePeriod, shutdownGracePeriodByPodPriority, shutdownGracePeriodCriticalPods,
  singleProcessOOMKill, staticPodPath, staticPodURL, staticPodURLHeader, streamingConnectionIdleTimeout, syncFrequency,
  systemCgroups, systemReserved, systemReservedCgroup, tlsCertFile, tlsCipherSuites, tlsCurvePreferences, tlsMinVersion,
  tlsPrivateKeyFile, topologyManagerPolicy, topologyManagerPolicyOptions, topologyManagerScope, tracing, userNamespaces,
  volumePluginDir, volumeStatsAggPeriod]
unregisteredApis: [
  autoscaling/v2beta1, autoscaling/v2beta2, coordination.k8s.io/v1alpha1, networking.k8s.io/v1alpha1,
  resource.k8s.io/v1alpha2, scheduling.k8s.io/v1alpha1, storagemigration.k8s.io/v1alpha1]
