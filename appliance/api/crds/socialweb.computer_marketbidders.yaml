---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: marketbidders.socialweb.computer
spec:
  group: socialweb.computer
  names:
    kind: MarketBidder
    listKind: MarketBidderList
    plural: marketbidders
    singular: marketbidder
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.did
      name: DID
      type: string
    - jsonPath: .status.free.cpus
      name: Free CPUs
      type: integer
    - jsonPath: .status.free.memoryMiB
      name: Free MiB
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: MarketBidder sells this machine's VMs on the compute market.
          Deleting it ends its contracts.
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
            description: MarketBidderSpec is what is wanted of a bidder.
            properties:
              account:
                description: MarketAccount is an ordinary account on any PDS.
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
              comms:
                description: Comms says how the app hears from its peers. Empty means
                  Both.
                enum:
                - XRPC
                - Firehose
                - Both
                type: string
              endpoint:
                description: Endpoint says how peers reach the app. On a local market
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
                description: Network says where the market is.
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
              policy:
                description: Policy says whom the app trades with. Empty means those
                  it vouches for.
                pattern: ^((bidder-|requester-)?(tangled-vouch|only-me|mutuals)|open|under-4-cpus|bid-payload)$
                type: string
              policyArgs:
                additionalProperties:
                  type: string
                description: PolicyArgs are maxCpus for under-4-cpus, and allowedPayloadNsids
                  for bid-payload.
                maxProperties: 8
                type: object
              sell:
                description: Sale says what a bidder sells.
                properties:
                  allowEmulation:
                    description: AllowEmulation sells guests although KVM does not
                      work. They are then many times as slow. A local market always
                      does.
                    type: boolean
                  allowMail:
                    description: AllowMail opens outbound port 25 to guests.
                    type: boolean
                  bandwidthMbit:
                    description: BandwidthMbit caps each guest's traffic, in megabits
                      a second. Unset, there is no cap.
                    format: int64
                    maximum: 1000000
                    minimum: 1
                    type: integer
                  cpuOvercommitPercent:
                    description: CPUOvercommitPercent is how many vCPUs are sold for
                      100 CPUs. Unset means 100. Memory is never overcommitted.
                    format: int64
                    maximum: 6400
                    minimum: 100
                    type: integer
                  cpus:
                    description: CPUs is how many of the host's CPUs guests share.
                      Unset, one is kept back if the host has more than two.
                    format: int64
                    maximum: 4096
                    minimum: 1
                    type: integer
                  image:
                    description: Image replaces Berth's own guest image.
                    properties:
                      sha256:
                        description: SHA256 is that file's checksum, in hexadecimal.
                        pattern: ^[0-9a-f]{64}$
                        type: string
                      url:
                        description: URL is where the qcow2 file is fetched.
                        pattern: ^https?://
                        type: string
                    required:
                    - sha256
                    - url
                    type: object
                  maxBids:
                    description: MaxBids is how many bids may be waiting for an accept,
                      a quarter of them for one requester. The default is 20000.
                    format: int64
                    minimum: -1
                    type: integer
                  maxDiskMiB:
                    description: MaxDiskMiB is the largest disk of one guest. Unset
                      means 100 GiB. Disks are sparse.
                    format: int64
                    minimum: 1024
                    type: integer
                  maxGuests:
                    description: MaxGuests is how many guests the machine runs at
                      a time. With that many it makes no bid. The default is 64.
                    format: int64
                    minimum: -1
                    type: integer
                  maxLifetime:
                    description: MaxLifetime is the longest that a request's expiresAt
                      may ask for. Unset means 24h.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: expected a duration of at least 1m, such as 72h
                      rule: duration(self) >= duration('1m')
                  memoryMiB:
                    description: MemoryMiB is what all guests have together. Unset,
                      a quarter of the host's memory is kept back, and at least 1
                      GiB.
                    format: int64
                    minimum: 128
                    type: integer
                  perRequester:
                    description: PerRequester caps what one account may rent at a
                      time. Zero means no cap.
                    properties:
                      cpus:
                        format: int64
                        minimum: 0
                        type: integer
                      memoryMiB:
                        format: int64
                        minimum: 0
                        type: integer
                    type: object
                type: object
              sharedOrigin:
                description: SharedOrigin replaces Endpoint with the origin of a gateway
                  on this machine, which passes the market's calls on to a requester.
                maxLength: 300
                type: string
              stopped:
                description: Stopped shuts the app down and keeps its state. It shows
                  Pending.
                type: boolean
              suspend:
                description: Suspend stops new contracts. Those that exist go on until
                  they end.
                type: boolean
              trust:
                description: |-
                  Trust lists DIDs, and handles in lowercase, that the app vouches for when it starts. One that is no longer listed keeps its vouch.
                  A handle goes on meaning the account that had it first.
                items:
                  maxLength: 253
                  pattern: ^(did:[a-z]+:[a-zA-Z0-9._:%-]*[a-zA-Z0-9._-]|([a-z0-9][-a-z0-9]*\.)+[a-z][-a-z0-9]*)$
                  type: string
                maxItems: 256
                type: array
                x-kubernetes-list-type: atomic
            required:
            - account
            type: object
          status:
            description: MarketBidderStatus is what was observed of a bidder.
            properties:
              accelerator:
                description: 'Accelerator is what new guests run under: kvm, or tcg,
                  which is software emulation.'
                type: string
              capacity:
                description: Capacity is what is for sale.
                properties:
                  cpus:
                    format: int64
                    minimum: 0
                    type: integer
                  memoryMiB:
                    format: int64
                    minimum: 0
                    type: integer
                type: object
              conditions:
                description: Conditions has Ready. When that is false, its reason
                  is Provisioning, Failed, Stopped, Suspended or Deleting.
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
              declines:
                description: Declines are the last 20 requests that got no bid or
                  no receipt since the bidder started, oldest first.
                items:
                  description: Decline is a request that a bidder turned down.
                  properties:
                    at:
                      format: date-time
                      type: string
                    kind:
                      description: Kind is capacity, unservable, policy or suspended.
                      type: string
                    reason:
                      type: string
                    requester:
                      type: string
                  required:
                  - at
                  - kind
                  - reason
                  - requester
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              did:
                description: DID is the account's DID, from the first login on.
                type: string
              endpoint:
                description: Endpoint is the origin at which peers reach the app.
                type: string
              free:
                description: Free is the capacity that is not sold.
                properties:
                  cpus:
                    format: int64
                    minimum: 0
                    type: integer
                  memoryMiB:
                    format: int64
                    minimum: 0
                    type: integer
                type: object
              guests:
                items:
                  description: SoldGuest is a guest that takes up some of a bidder's
                    capacity.
                  properties:
                    cpus:
                      format: int64
                      minimum: 0
                      type: integer
                    expiresAt:
                      format: date-time
                      type: string
                    id:
                      type: string
                    memoryMiB:
                      format: int64
                      minimum: 0
                      type: integer
                    requester:
                      type: string
                    role:
                      type: string
                    since:
                      format: date-time
                      type: string
                    state:
                      description: State is Running, Paused while the host's disk
                        is nearly full, or Stopped until it is started again. It is
                        empty before the first start.
                      type: string
                  required:
                  - expiresAt
                  - id
                  - requester
                  - role
                  - since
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
                description: AppPhase sums up the state of a bidder or a requester.
                enum:
                - Pending
                - Ready
                - Suspended
                - Deleting
                - Failed
                type: string
              quotas:
                description: Quotas says how much is taken of sell.maxGuests and sell.maxBids.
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
              usage:
                items:
                  description: Usage is how long an account's VMs have run in all.
                  properties:
                    account:
                      type: string
                    vmSeconds:
                      format: int64
                      type: integer
                  required:
                  - account
                  - vmSeconds
                  type: object
                type: array
                x-kubernetes-list-type: atomic
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
