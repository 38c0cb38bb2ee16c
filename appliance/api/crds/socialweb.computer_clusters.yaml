---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: clusters.socialweb.computer
spec:
  group: socialweb.computer
  names:
    kind: Cluster
    listKind: ClusterList
    plural: clusters
    singular: cluster
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.version
      name: Version
      type: string
    - jsonPath: .status.URL
      name: URL
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Cluster is one hosted Kubernetes control plane.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          spec:
            default: {}
            description: ClusterSpec is what is wanted of a cluster.
            properties:
              account:
                description: Account is the owner's DID, and cannot change. Without
                  one the cluster is the operator's.
                maxLength: 155
                pattern: ^did:[a-z]+:[a-zA-Z0-9._:%-]*[a-zA-Z0-9._-]$
                type: string
              apiAudiences:
                description: APIAudiences are the audiences that the apiserver accepts
                  in a token, from the next start on. Empty means the issuer.
                items:
                  maxLength: 256
                  pattern: ^[-a-zA-Z0-9._~:/]+$
                  type: string
                maxItems: 16
                type: array
                x-kubernetes-list-type: atomic
              deleteAfter:
                description: DeleteAfter is how long after its creation the cluster
                  is deleted, whatever its phase.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: expected a duration of at least 1s, such as 2h
                  rule: duration(self) >= duration('1s')
              features:
                description: Features are its feature gates, API groups and admission
                  plugins.
                properties:
                  admissionPlugins:
                    additionalProperties:
                      type: boolean
                    description: AdmissionPlugins turns plugins on or off.
                    maxProperties: 64
                    type: object
                  apiGroups:
                    additionalProperties:
                      type: boolean
                    description: APIGroups turns versions of API groups, such as resource.k8s.io/v1beta2,
                      on or off.
                    maxProperties: 64
                    type: object
                  featureGates:
                    additionalProperties:
                      type: boolean
                    description: FeatureGates turns gates on or off.
                    maxProperties: 64
                    type: object
                type: object
              gateway:
                description: Gateway names the gateway whose quotas and node settings
                  apply, and whose deletion deletes the cluster.
                properties:
                  name:
                    maxLength: 253
                    minLength: 1
                    type: string
                  namespace:
                    maxLength: 253
                    minLength: 1
                    type: string
                required:
                - name
                - namespace
                type: object
              limits:
                description: Limits replace the appliance's.
                properties:
                  cpus:
                    anyOf:
                    - type: integer
                    - type: string
                    description: CPUs is that of the control plane, from 100m to 1024.
                    pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                    x-kubernetes-int-or-string: true
                  loadBalancerPorts:
                    description: |-
                      LoadBalancerPorts is how many of the appliance's ports its Services may have. Unset, that is 32 for the operator's clusters, and
                      what the gateway's quota allows for an account's.
                    format: int32
                    maximum: 256
                    minimum: 0
                    type: integer
                  memory:
                    anyOf:
                    - type: integer
                    - type: string
                    description: Memory is that of the control plane, at least 512Mi.
                    pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                    x-kubernetes-int-or-string: true
                  storage:
                    anyOf:
                    - type: integer
                    - type: string
                    description: Storage is the size of its objects, at least 8Mi.
                    pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                    x-kubernetes-int-or-string: true
                  writeRate:
                    anyOf:
                    - type: integer
                    - type: string
                    description: WriteRate is how much it may write in a second, at
                      least 64Ki.
                    pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                    x-kubernetes-int-or-string: true
                type: object
              metrics:
                description: Metrics can be false, and then Berth leaves the Metrics
                  API to a server that you install.
                type: boolean
              nodes:
                description: Nodes says how the cluster gets nodes. What is left out
                  is the appliance's setting.
                properties:
                  hold:
                    description: Hold is how long a node is kept when it is not needed.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: expected a duration of at least 1s, such as 2m
                      rule: duration(self) >= duration('1s')
                  local:
                    description: Local is how many nodes run on the host itself. The
                      cluster's admin is then root on the host.
                    format: int32
                    maximum: 5
                    minimum: 0
                    type: integer
                  max:
                    description: Max is the most nodes that the cluster has. If min
                      is higher, that counts.
                    format: int32
                    maximum: 32
                    minimum: 1
                    type: integer
                  min:
                    description: Min is how many nodes the cluster keeps without demand.
                    format: int32
                    maximum: 32
                    minimum: 0
                    type: integer
                  podsPerNode:
                    description: PodsPerNode is the number of pods for which one node
                      is rented.
                    format: int32
                    maximum: 110
                    minimum: 1
                    type: integer
                  requester:
                    description: Requester rents the nodes. Without it, a cluster
                      that the operator made uses the appliance's own.
                    properties:
                      name:
                        maxLength: 253
                        minLength: 1
                        type: string
                      namespace:
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - name
                    - namespace
                    type: object
                type: object
              oidc:
                description: OIDC lets people sign in with an OpenID Connect provider.
                properties:
                  ca:
                    description: CA is the authority of the provider's certificate,
                      in PEM. Unset, the system's are trusted.
                    maxLength: 16384
                    type: string
                  clientID:
                    description: ClientID is the audience that a token must have.
                    maxLength: 256
                    minLength: 1
                    type: string
                  groupsClaim:
                    description: GroupsClaim lists the user's groups. Unset, it is
                      groups.
                    maxLength: 256
                    type: string
                  issuer:
                    description: Issuer is the provider's URL, exactly as its tokens
                      have it.
                    maxLength: 256
                    type: string
                  usernameClaim:
                    description: UsernameClaim names the user. Unset, it is sub.
                    maxLength: 256
                    type: string
                required:
                - clientID
                - issuer
                type: object
              podWait:
                description: PodWait is how long an upgrade waits for the pods outside
                  kube-system to end before it goes ahead. Unset, that is 30 minutes.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: expected a duration such as 10m, or 0s
                  rule: duration(self) >= duration('0s')
              publishInfra:
                description: PublishInfra makes the gateway copy the cluster's nodes
                  to a record in its owner's repo.
                type: boolean
              publishIssuer:
                description: PublishIssuer serves the OpenID discovery documents of
                  its ServiceAccount tokens to anyone, at status.issuer.
                type: boolean
              running:
                default: true
                description: Running says whether the control plane should be up.
                  A cluster that is not running keeps its data.
                type: boolean
              serviceAccountIssuer:
                description: |-
                  ServiceAccountIssuer is the issuer of ServiceAccount tokens, from the next start on. Empty means
                  https://kubernetes.default.svc.cluster.local.
                maxLength: 256
                pattern: ^https://[a-zA-Z0-9][-a-zA-Z0-9._~:/]*$
                type: string
              sleepAfter:
                description: SleepAfter is how long the cluster may be idle before
                  its control plane's processes are stopped. Unset, it never sleeps.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: expected a duration of at least 1s, such as 10m
                  rule: duration(self) >= duration('1s')
              sleepWorkloads:
                description: |-
                  SleepWorkloads lets the cluster sleep although it has Deployments or StatefulSets. It then ends their pods and gives up its nodes, and a
                  visitor to an Ingress wakes it. Without sleepAfter, it sleeps after 10 minutes.
                type: boolean
              startRequests:
                description: StartRequests counts requests to start. Raising it wakes
                  a sleeping cluster, and retries a start or an upgrade that failed.
                format: int64
                type: integer
              vault:
                description: Vault gives the cluster an OpenBao server of its own,
                  and syncs its ExternalSecrets. Turning it off keeps the data.
                type: boolean
              version:
                description: Version is the wanted Kubernetes version, such as 1.37.3.
                  A change is an upgrade. With "1.37", a cluster that runs another
                  minor version gets the newest patch, and then keeps it. Empty means
                  the one that it has, which at first is the appliance's default.
                maxLength: 16
                pattern: ^1\.(3[3-9]|[4-9][0-9])(\.(0|[1-9][0-9]{0,2}))?$
                type: string
                x-kubernetes-validations:
                - message: 'this Berth''s nodes run Kubernetes 1.33 to 1.37: choose
                    a version from `berth cluster versions`, or update Berth'
                  rule: self.matches('^1[.]3[3-7]([.]|$)')
            type: object
            x-kubernetes-validations:
            - message: a cluster's account cannot change
              rule: has(self.account) == has(oldSelf.account) && (!has(self.account)
                || self.account == oldSelf.account)
            - message: 'only the operator''s own clusters can have local nodes, since
                their admin is root on the host: rent nodes, or join a machine'
              rule: '!has(self.account) || !has(self.nodes) || !has(self.nodes.local)
                || self.nodes.local == 0'
          status:
            description: ClusterStatus is what was observed of a cluster.
            properties:
              URL:
                description: URL is the HTTPS address at which clients reach the cluster's
                  API.
                type: string
              accountQuota:
                description: AccountQuota is the gateway's limit on the bytes in all
                  of the owner's clusters, or -1 for no limit. It stays in force while
                  the gateway is missing.
                format: int64
                type: integer
              alertReasons:
                description: AlertReasons has one word for each of alerts.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              alerts:
                description: Alerts says what the operator should look into, even
                  if the cluster is Ready.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              appliance:
                description: Appliance is the id of the appliance that reconciles
                  the cluster.
                type: string
              backups:
                description: Backups says how recent the cluster's backups are.
                properties:
                  daily:
                    description: Daily is about the backups that stay on the appliance.
                      They have no volumes.
                    properties:
                      lastAt:
                        description: LastAt is when its last good backup was taken.
                        format: date-time
                        type: string
                      location:
                        description: Location is the path or the s3:// address of
                          that backup.
                        type: string
                      mark:
                        description: Mark tells whether the cluster has changed since.
                        type: string
                      problem:
                        description: Problem says why its last attempt failed, and
                          is empty if that succeeded.
                        type: string
                    type: object
                  lastAt:
                    description: LastAt is when the last good backup was taken, by
                      a schedule, a command or an upgrade. One that left volumes out
                      does not count.
                    format: date-time
                    type: string
                  schedules:
                    additionalProperties:
                      description: ScheduleStatus is what one schedule has done for
                        one cluster.
                      properties:
                        lastAt:
                          description: LastAt is when its last good backup was taken.
                          format: date-time
                          type: string
                        location:
                          description: Location is the path or the s3:// address of
                            that backup.
                          type: string
                        problem:
                          description: Problem says why its last attempt failed, and
                            is empty if that succeeded.
                          type: string
                      type: object
                    description: Schedules has the outcome of each schedule that covers
                      the cluster, by its name.
                    type: object
                type: object
              compactionLag:
                description: CompactionLag is how many old revisions wait to be removed
                  from the table. It is absent unless compaction is behind.
                format: int64
                type: integer
              conditions:
                items:
                  description: Condition contains details for one aspect of the current
                    state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: |-
                        lastTransitionTime is the last time the condition transitioned from one status to another.
                        This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: |-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: |-
                        observedGeneration represents the .metadata.generation that the condition was set based upon.
                        For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date
                        with respect to the current state of the instance.
                      format: int64
                      minimum: 0
                      type: integer
                    reason:
                      description: |-
                        reason contains a programmatic identifier indicating the reason for the condition's last transition.
                        Producers of specific condition types may define expected values and meanings for this field,
                        and whether the values are considered a guaranteed API.
                        The value should be a CamelCase string.
                        This field may not be empty.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      maxLength: 316
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              diskBytes:
                description: DiskBytes is the size of its table, with their history
                  and the indexes, rounded up to 1 MiB.
                format: int64
                type: integer
              firstInstance:
                description: FirstInstance is set once a restore has replaced the
                  instance. The cluster's names on the shared port keep this id.
                pattern: ^[0-9a-f]{16}$
                type: string
              front:
                description: FrontStatus describes the API proxy, which listens on
                  the host and passes requests on to the cluster's kube-apiserver.
                properties:
                  address:
                    description: Address is where the API proxy listens on the host.
                    type: string
                  port:
                    description: Port is allocated to the cluster for as long as it
                      exists.
                    format: int32
                    type: integer
                  ready:
                    description: Ready says whether requests are passed on at once.
                    type: boolean
                required:
                - address
                - port
                - ready
                type: object
              instance:
                description: Instance is the id that the cluster's database, keys,
                  port and subnet belong to. A cluster that is created again gets
                  a new one.
                pattern: ^[0-9a-f]{16}$
                type: string
              issuer:
                description: Issuer is where the discovery documents of its ServiceAccount
                  tokens are published.
                type: string
              members:
                description: Members lists the control plane's running processes.
                items:
                  description: MemberStatus describes one process of a control plane.
                  properties:
                    name:
                      type: string
                    pid:
                      description: PID is the process id on the appliance.
                      format: int32
                      type: integer
                  required:
                  - name
                  - pid
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              nodeExpiry:
                description: NodeExpiry is the Unix time at which the first node's
                  session ends. Zero means never; absent means unknown.
                format: int64
                type: integer
              nodes:
                description: ClusterNodes sums up a cluster's nodes.
                properties:
                  claims:
                    description: Claims counts all claims.
                    format: int32
                    type: integer
                  demand:
                    description: Demand counts the pods that need a node.
                    format: int32
                    type: integer
                  joined:
                    description: Joined counts the claims of own machines, without
                      the local nodes.
                    format: int32
                    type: integer
                  pending:
                    description: Pending counts the pods that have no node yet.
                    format: int32
                    type: integer
                  ready:
                    description: Ready counts the nodes that take pods.
                    format: int32
                    type: integer
                  rentedVolumes:
                    description: RentedVolumes are the volumes whose only copy is
                      on a rented node.
                    properties:
                      count:
                        description: Count counts them all.
                        format: int32
                        type: integer
                      names:
                        description: Names are the first 16, each like "default/data
                          on node NAME".
                        items:
                          type: string
                        type: array
                        x-kubernetes-list-type: atomic
                    type: object
                  target:
                    description: Target counts the nodes that are wanted for them.
                    format: int32
                    type: integer
                  warnings:
                    description: Warnings collects the warnings of the cluster's NodeClaims.
                    items:
                      type: string
                    type: array
                    x-kubernetes-list-type: atomic
                type: object
              phase:
                description: Phase sums up a cluster's state.
                enum:
                - Initializing
                - Ready
                - Sleeping
                - Unavailable
                - Draining
                type: string
              retainedVersion:
                description: RetainedVersion is the Kubernetes version that the idle
                  slot last ran, which a rollback returns to.
                type: string
              settings:
                description: Settings is a digest of the features and the published
                  issuer that the control plane was started with.
                type: string
              slot:
                description: 'Slot names the set of control-plane processes that serves:
                  a or b. An upgrade moves to the other.'
                enum:
                - a
                - b
                type: string
              storedBytes:
                description: StoredBytes is the size of the cluster's objects, rounded
                  up to 64 KiB.
                format: int64
                type: integer
              subnet:
                description: Subnet is the subnet of the cluster's network namespace.
                type: string
              upgrade:
                description: Upgrade is the last upgrade or rollback.
                properties:
                  backup:
                    description: Backup is the file on the appliance that was written
                      before a change of the minor version.
                    type: string
                  from:
                    type: string
                  generation:
                    description: Generation is the generation of the spec that asked
                      for the upgrade. One that was refused or failed is tried again
                      when the spec changes.
                    format: int64
                    type: integer
                  message:
                    description: Message is the step in progress, the cause of a failure,
                      or what was observed.
                    type: string
                  phase:
                    description: UpgradePhase says how far an upgrade is.
                    enum:
                    - Waiting
                    - Rolling
                    - Observing
                    - Completed
                    - Refused
                    - Failed
                    type: string
                  podsRunning:
                    description: PodsRunning is true if it went ahead though pods
                      outside kube-system still ran.
                    type: boolean
                  startedAt:
                    format: date-time
                    type: string
                  swappedAt:
                    description: SwappedAt is when the API proxy switched to the new
                      slot.
                    format: date-time
                    type: string
                  to:
                    type: string
                required:
                - from
                - generation
                - phase
                - startedAt
                - to
                type: object
              version:
                description: Version is the active slot's Kubernetes version.
                pattern: ^[0-9]+\.[0-9]+\.[0-9]+$
                type: string
              volumes:
                description: Volumes lists the volumes of the StorageClass berth.
                items:
                  description: ClusterVolume is one of a cluster's volumes on the
                    appliance.
                  properties:
                    claim:
                      description: Claim is the namespace/name of its PersistentVolumeClaim,
                        or of the last that it had.
                      type: string
                    kept:
                      description: Kept is true if no PersistentVolume names it any
                        more. Its data stays until someone deletes the volume or the
                        cluster.
                      type: boolean
                    name:
                      description: Name is the volumeHandle of its PersistentVolume.
                      type: string
                    node:
                      description: Node is the one node that may read and write it
                        now.
                      type: string
                    problem:
                      description: Problem says why it cannot be used, or why its
                        I/O waits.
                      type: string
                    sizeBytes:
                      description: SizeBytes is how much it can hold.
                      format: int64
                      type: integer
                    usedBytes:
                      description: UsedBytes is how much it takes of the appliance's
                        disk, rounded up to 1 MiB.
                      format: int64
                      type: integer
                  required:
                  - name
                  - sizeBytes
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              wakeAt:
                description: WakeAt is when a sleeping cluster wakes for its next
                  CronJob.
                format: date-time
                type: string
              wakeBytes:
                description: WakeBytes is the memory that its local nodes had when
                  they were last put to sleep. A visitor wakes it only if the host
                  has that.
                format: int64
                type: integer
            type: object
        type: object
        x-kubernetes-validations:
        - message: a cluster's name is at most 63 lowercase letters, digits and dashes,
            and starts and ends with a letter or digit
          rule: self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')
    served: true
    storage: true
    subresources:
      status: {}
