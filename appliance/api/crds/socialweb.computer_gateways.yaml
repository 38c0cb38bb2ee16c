---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: gateways.socialweb.computer
spec:
  group: socialweb.computer
  names:
    kind: Gateway
    listKind: GatewayList
    plural: gateways
    singular: gateway
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.profile
      name: Profile
      type: string
    - jsonPath: .status.endpoint
      name: URL
      type: string
    - jsonPath: .status.message
      name: Message
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          Gateway lets accounts manage clusters of their own, by XRPC, in a browser and from the command line.
          Deleting it deletes those clusters.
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
            description: GatewaySpec is what is wanted of a gateway.
            properties:
              admission:
                description: Admission says which accounts may have clusters.
                properties:
                  accounts:
                    description: Accounts are admitted whatever the policy says.
                    items:
                      maxLength: 155
                      type: string
                    maxItems: 1024
                    type: array
                    x-kubernetes-list-type: atomic
                  operator:
                    description: Operator is the DID whose vouches the policy consults.
                      Empty means the gateway's own account.
                    maxLength: 155
                    type: string
                  policy:
                    description: Policy is tangled-vouch, which is the default, only-me,
                      mutuals or open.
                    maxLength: 64
                    type: string
                type: object
              bidderDids:
                description: BidderDIDs are asked for every contract. The gateway's
                  own account vouches for them.
                items:
                  type: string
                maxItems: 64
                type: array
                x-kubernetes-list-type: atomic
              clusterProvider:
                description: ClusterProvider is how the gateway's clusters scale.
                  What is left out is the appliance's setting.
                properties:
                  scaleHold:
                    description: ScaleHold replaces the appliance's nodes.hold. It
                      is a duration of at least 1s.
                    maxLength: 32
                    type: string
                  scaleMaxNodes:
                    description: ScaleMaxNodes replaces nodes.max.
                    format: int32
                    type: integer
                  scalePodsPerNode:
                    description: ScalePodsPerNode replaces nodes.podsPerNode.
                    format: int32
                    type: integer
                type: object
              comms:
                description: Comms is passed to the requesters. Empty means XRPC,
                  since a firehose would take a connection for each account.
                enum:
                - XRPC
                - Firehose
                - Both
                type: string
              identity:
                description: Identity is an account of the gateway's own, whose requester
                  rents for the operator's tokens. Without one the gateway is a did:web.
                properties:
                  grantRef:
                    description: GrantRef is the vault path of an OAuth grant, which
                      a gateway got when the account signed in.
                    maxLength: 512
                    minLength: 1
                    type: string
                  handle:
                    description: Handle is the account's handle or DID.
                    maxLength: 253
                    minLength: 3
                    type: string
                  passwordRef:
                    description: PasswordRef is the vault path of the account's app
                      password.
                    maxLength: 512
                    minLength: 1
                    type: string
                  pds:
                    description: PDS is the origin of the account's server. Empty
                      means the one that its DID document names.
                    maxLength: 2048
                    pattern: ^https?://
                    type: string
                required:
                - handle
                type: object
                x-kubernetes-validations:
                - message: give either passwordRef or grantRef
                  rule: has(self.passwordRef) != has(self.grantRef)
              ingress:
                description: Ingress says how the gateway is reached. On a local market
                  it may be left out.
                properties:
                  acmeDirectory:
                    description: ACMEDirectory is the certificate authority to ask
                      in place of those files. Naming one accepts its terms of service.
                    type: string
                  certFile:
                    description: CertFile holds the certificate, in PEM. It is read
                      again when it changes.
                    type: string
                  dispatcher:
                    description: Dispatcher replaces all of those with an origin from
                      the public Berth that links.relay names, for a machine behind
                      NAT.
                    type: boolean
                  iroh:
                    description: Iroh replaces all of those with an iroh endpoint,
                      which needs no name, certificate or open port.
                    type: boolean
                  keyFile:
                    description: KeyFile holds its key.
                    type: string
                  listen:
                    description: |-
                      Listen is the HOST:PORT behind the URL. Empty means the URL's port on every address. Endpoints, the dispatcher and the shared port
                      may share one.
                    type: string
                  sharedPort:
                    description: SharedPort replaces all of those with the origin
                      of the appliance's shared port. One app can have it.
                    type: boolean
                  url:
                    description: URL is the origin that peers dial. It has a DNS name.
                    maxLength: 300
                    pattern: ^https://
                    type: string
                type: object
                x-kubernetes-validations:
                - message: give either url or dispatcher
                  rule: '!(has(self.url) && has(self.dispatcher) && self.dispatcher)'
                - message: iroh replaces the other settings
                  rule: '!(has(self.iroh) && self.iroh && (has(self.url) || has(self.dispatcher)
                    && self.dispatcher || has(self.sharedPort) && self.sharedPort))'
              network:
                description: Network says where accounts and bidders are found.
                properties:
                  caBundle:
                    description: CABundle holds certificates in PEM that are trusted
                      beside the system's.
                    maxLength: 65536
                    type: string
                  dispatcher:
                    description: Dispatcher is the origin of that dispatcher, for
                      an app on another machine than the market's. The app keeps a
                      tunnel open to it.
                    maxLength: 300
                    pattern: ^https://
                    type: string
                  hosts:
                    additionalProperties:
                      type: string
                    description: |-
                      Hosts maps a name, with all its subdomains, or a name:port to the address:port that serves it.
                      Other names in records and DID documents are dialled only at public addresses.
                    maxProperties: 64
                    type: object
                  ingressHost:
                    description: IngressHost is the name under which a local market's
                      dispatcher gives each app a subdomain.
                    type: string
                  linkRelay:
                    description: LinkRelay is the link ticket of the market's machine,
                      which relays for the guests that such an app sells.
                    maxLength: 1024
                    type: string
                  plcUrl:
                    description: PLCURL is the directory of did:plc identities. Empty
                      means https://plc.directory.
                    pattern: ^https?://
                    type: string
                  relays:
                    description: Relays are the origins where offerings are listed.
                      There is no default.
                    items:
                      pattern: ^https?://
                      type: string
                    maxItems: 8
                    type: array
                    x-kubernetes-list-type: atomic
                  streams:
                    description: |-
                      Streams are the WebSocket URLs that are followed for peers' records. Each ends in /xrpc/network.bsky.jetstream.subscribeEvents or
                      /xrpc/com.atproto.sync.subscribeRepos. Without any, the firehose of each relay but Bluesky's is followed.
                    items:
                      pattern: ^wss?://
                      type: string
                    maxItems: 8
                    type: array
                    x-kubernetes-list-type: atomic
                type: object
              options:
                additionalProperties:
                  type: string
                description: |-
                  Options are node-policy and node-policy-args (JSON), which replace the appliance's nodes.policy; node-download-base, which replaces
                  nodes.downloads.base; and downloads-dir, which has the agent as x86_64/berth and aarch64/berth.
                maxProperties: 16
                type: object
              overrides:
                additionalProperties:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                description: |-
                  Overrides are JSON merge patches for the specs of the components requester, accountRequesters and clusters. That of clusters applies
                  when one is made.
                maxProperties: 16
                type: object
              profile:
                default: prod
                description: Profile is prod, market-network or requester.
                maxLength: 64
                type: string
              quota:
                description: GatewayQuota limits what a gateway's accounts may use.
                properties:
                  accounts:
                    description: Accounts is how many accounts may have signed in,
                      each with its OAuth grant. The default is 1024.
                    format: int64
                    minimum: -1
                    type: integer
                  claimsPerCluster:
                    description: ClaimsPerCluster limits a cluster's NodeClaims. The
                      default is 64.
                    format: int64
                    minimum: -1
                    type: integer
                  clustersPerAccount:
                    description: ClustersPerAccount is 5 by default.
                    format: int64
                    minimum: -1
                    type: integer
                  contracts:
                    description: Contracts limits the open contracts of all the gateway's
                      requesters. The default is 1024.
                    format: int64
                    minimum: -1
                    type: integer
                  contractsPerRequester:
                    description: ContractsPerRequester limits one requester's open
                      contracts. The default is 64.
                    format: int64
                    minimum: -1
                    type: integer
                  loadBalancerPortsPerAccount:
                    description: LoadBalancerPortsPerAccount limits the appliance's
                      ports that an account's Services have. The default is none.
                    format: int64
                    minimum: -1
                    type: integer
                  storedBytesPerAccount:
                    description: StoredBytesPerAccount bounds the objects in all of
                      an account's clusters. The default is 1 GiB.
                    format: int64
                    minimum: -1
                    type: integer
                  volumeBytesPerAccount:
                    description: VolumeBytesPerAccount bounds the sizes of the volumes
                      in all of an account's clusters. The default is 50 GiB.
                    format: int64
                    minimum: -1
                    type: integer
                type: object
              requesterRef:
                description: RequesterRef names the MarketRequester whose account
                  rents the nodes, in the profile requester.
                properties:
                  kind:
                    type: string
                  name:
                    type: string
                  namespace:
                    type: string
                type: object
              stopped:
                description: Stopped shuts the gateway down and keeps its state. It
                  shows Pending.
                type: boolean
              suspend:
                description: Suspend stops new clusters and new rentals. What exists
                  goes on, and can be stopped and deleted.
                type: boolean
            type: object
          status:
            description: GatewayStatus is what was observed of a Gateway or an SshGateway.
            properties:
              components:
                items:
                  description: GatewayComponent is one part of a gateway.
                  properties:
                    message:
                      type: string
                    name:
                      type: string
                    ready:
                      type: boolean
                  required:
                  - name
                  - ready
                  type: object
                type: array
                x-kubernetes-list-type: atomic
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
              did:
                description: DID is an audience for service tokens.
                type: string
              endpoint:
                description: Endpoint is the origin of the API and the console.
                type: string
              listeners:
                items:
                  description: Listener is one address at which a gateway takes connections.
                  properties:
                    hostKey:
                      description: HostKey is an SSH listener's host key, as its type
                        and its base64.
                      type: string
                    name:
                      type: string
                    url:
                      type: string
                  required:
                  - name
                  - url
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              message:
                type: string
              observedGeneration:
                description: ObservedGeneration is the generation of the spec that
                  the phase is about.
                format: int64
                type: integer
              phase:
                description: GatewayPhase sums up the state of a Gateway or an SshGateway.
                enum:
                - Pending
                - Provisioning
                - Ready
                - Suspended
                - Deleting
                - Failed
                type: string
              usage:
                description: Usage has a row for each quota. For one that is per account,
                  cluster or requester, it shows the one that is nearest to its limit.
                items:
                  description: QuotaUsage is how much of a quota is taken.
                  properties:
                    limit:
                      description: Limit is -1 if there is none.
                      format: int64
                      type: integer
                    name:
                      type: string
                    used:
                      format: int64
                      type: integer
                  required:
                  - limit
                  - name
                  - used
                  type: object
                type: array
                x-kubernetes-list-type: atomic
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: a gateway's name is at most 40 lowercase letters, digits and dashes,
            and starts and ends with a letter or digit
          rule: self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?$')
    served: true
    storage: true
    subresources:
      status: {}
