---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: marketnetworks.socialweb.computer
spec:
  group: socialweb.computer
  names:
    kind: MarketNetwork
    listKind: MarketNetworkList
    plural: marketnetworks
    singular: marketnetwork
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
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
          MarketNetwork is a whole private market on this machine, with its apps. Other machines can be invited to it. It must be in the operator's namespace.
          Deleting it ends its contracts and erases its accounts.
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
            description: MarketNetworkSpec is what is wanted of a local market.
            properties:
              apps:
                description: Apps are the market's parties, each with an account.
                  Their settings are those of their kinds.
                items:
                  description: NetworkApp is a bidder, a requester, a gateway or an
                    SSH gateway of a local market. Its settings are those of its kind.
                  properties:
                    endpoint:
                      description: Endpoint replaces the origin that the market gives
                        the app.
                      properties:
                        acmeDirectory:
                          description: ACMEDirectory is the certificate authority
                            to ask in place of those files. Naming one accepts its
                            terms of service.
                          type: string
                        certFile:
                          description: CertFile holds the certificate, in PEM. It
                            is read again when it changes.
                          type: string
                        dispatcher:
                          description: Dispatcher replaces all of those with an origin
                            from the public Berth that links.relay names, for a machine
                            behind NAT.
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
                          description: URL is the origin that peers dial. It has a
                            DNS name.
                          maxLength: 300
                          pattern: ^https://
                          type: string
                      type: object
                      x-kubernetes-validations:
                      - message: give either url or dispatcher
                        rule: '!(has(self.url) && has(self.dispatcher) && self.dispatcher)'
                      - message: iroh replaces the other settings
                        rule: '!(has(self.iroh) && self.iroh && (has(self.url) ||
                          has(self.dispatcher) && self.dispatcher || has(self.sharedPort)
                          && self.sharedPort))'
                    kind:
                      description: AppKind is the kind of object that a local market
                        makes for an app.
                      enum:
                      - MarketBidder
                      - MarketRequester
                      - Gateway
                      - SshGateway
                      type: string
                    name:
                      description: Name is up to 30 lowercase letters, digits and
                        single dashes.
                      maxLength: 30
                      pattern: ^[a-z0-9]+(-[a-z0-9]+)*$
                      type: string
                    options:
                      additionalProperties:
                        type: string
                      maxProperties: 16
                      type: object
                    policy:
                      description: Policy says whom the app trades with or, for a
                        Gateway, whom it admits.
                      maxLength: 64
                      type: string
                    policyArgs:
                      additionalProperties:
                        type: string
                      maxProperties: 8
                      type: object
                    quota:
                      description: GatewayQuota limits what a gateway's accounts may
                        use.
                      properties:
                        accounts:
                          description: Accounts is how many accounts may have signed
                            in, each with its OAuth grant. The default is 1024.
                          format: int64
                          minimum: -1
                          type: integer
                        claimsPerCluster:
                          description: ClaimsPerCluster limits a cluster's NodeClaims.
                            The default is 64.
                          format: int64
                          minimum: -1
                          type: integer
                        clustersPerAccount:
                          description: ClustersPerAccount is 5 by default.
                          format: int64
                          minimum: -1
                          type: integer
                        contracts:
                          description: Contracts limits the open contracts of all
                            the gateway's requesters. The default is 1024.
                          format: int64
                          minimum: -1
                          type: integer
                        contractsPerRequester:
                          description: ContractsPerRequester limits one requester's
                            open contracts. The default is 64.
                          format: int64
                          minimum: -1
                          type: integer
                        loadBalancerPortsPerAccount:
                          description: LoadBalancerPortsPerAccount limits the appliance's
                            ports that an account's Services have. The default is
                            none.
                          format: int64
                          minimum: -1
                          type: integer
                        storedBytesPerAccount:
                          description: StoredBytesPerAccount bounds the objects in
                            all of an account's clusters. The default is 1 GiB.
                          format: int64
                          minimum: -1
                          type: integer
                        volumeBytesPerAccount:
                          description: VolumeBytesPerAccount bounds the sizes of the
                            volumes in all of an account's clusters. The default is
                            50 GiB.
                          format: int64
                          minimum: -1
                          type: integer
                      type: object
                    remote:
                      description: Remote makes it an account for an app on another
                        machine, which `berth market invite` gives a password. No
                        object is made here.
                      type: boolean
                    sell:
                      description: Sale says what a bidder sells.
                      properties:
                        allowEmulation:
                          description: AllowEmulation sells guests although KVM does
                            not work. They are then many times as slow. A local market
                            always does.
                          type: boolean
                        allowMail:
                          description: AllowMail opens outbound port 25 to guests.
                          type: boolean
                        bandwidthMbit:
                          description: BandwidthMbit caps each guest's traffic, in
                            megabits a second. Unset, there is no cap.
                          format: int64
                          maximum: 1000000
                          minimum: 1
                          type: integer
                        cpuOvercommitPercent:
                          description: CPUOvercommitPercent is how many vCPUs are
                            sold for 100 CPUs. Unset means 100. Memory is never overcommitted.
                          format: int64
                          maximum: 6400
                          minimum: 100
                          type: integer
                        cpus:
                          description: CPUs is how many of the host's CPUs guests
                            share. Unset, one is kept back if the host has more than
                            two.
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
                          description: MaxBids is how many bids may be waiting for
                            an accept, a quarter of them for one requester. The default
                            is 20000.
                          format: int64
                          minimum: -1
                          type: integer
                        maxDiskMiB:
                          description: MaxDiskMiB is the largest disk of one guest.
                            Unset means 100 GiB. Disks are sparse.
                          format: int64
                          minimum: 1024
                          type: integer
                        maxGuests:
                          description: MaxGuests is how many guests the machine runs
                            at a time. With that many it makes no bid. The default
                            is 64.
                          format: int64
                          minimum: -1
                          type: integer
                        maxLifetime:
                          description: MaxLifetime is the longest that a request's
                            expiresAt may ask for. Unset means 24h.
                          maxLength: 32
                          type: string
                          x-kubernetes-validations:
                          - message: expected a duration of at least 1m, such as 72h
                            rule: duration(self) >= duration('1m')
                        memoryMiB:
                          description: MemoryMiB is what all guests have together.
                            Unset, a quarter of the host's memory is kept back, and
                            at least 1 GiB.
                          format: int64
                          minimum: 128
                          type: integer
                        perRequester:
                          description: PerRequester caps what one account may rent
                            at a time. Zero means no cap.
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
                    ssh:
                      description: NetworkSSH has the settings of an SshGateway that
                        is a local market's app.
                      properties:
                        authorizedKeys:
                          description: AuthorizedKeys may log in as the app's own
                            account, APP.alice.test.
                          items:
                            maxLength: 4096
                            type: string
                          maxItems: 64
                          type: array
                          x-kubernetes-list-type: atomic
                        gateway:
                          description: Gateway is the name of the app, a Gateway,
                            whose account rents the VMs.
                          maxLength: 30
                          pattern: ^[a-z0-9]+(-[a-z0-9]+)*$
                          type: string
                        listen:
                          description: Listen is a HOST:PORT. Empty means port 2222
                            of the market's bindAddress.
                          maxLength: 64
                          type: string
                      required:
                      - gateway
                      type: object
                    stopped:
                      type: boolean
                    suspend:
                      type: boolean
                  required:
                  - kind
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: 'plc, relay, alice, bob and dispatcher are the services''
                      names: choose another'
                    rule: '!(self.name in [''plc'', ''relay'', ''alice'', ''bob'',
                      ''dispatcher''])'
                  - message: only a Gateway has options and quota
                    rule: '!has(self.options) && !has(self.quota) || self.kind ==
                      ''Gateway'''
                  - message: only a MarketBidder has sell
                    rule: '!has(self.sell) || self.kind == ''MarketBidder'''
                  - message: an SshGateway, and no other kind, has ssh, with the name
                      of its gateway
                    rule: has(self.ssh) == (self.kind == 'SshGateway')
                  - message: an SshGateway has its gateway's policy, and no endpoint
                    rule: self.kind != 'SshGateway' || !has(self.policy) && !has(self.policyArgs)
                      && !has(self.endpoint)
                  - message: a remote app is a MarketBidder or a MarketRequester,
                      whose settings are on its own machine
                    rule: '!has(self.remote) || !self.remote || self.kind in [''MarketBidder'',
                      ''MarketRequester''] && !has(self.policy) && !has(self.policyArgs)
                      && !has(self.endpoint) && !has(self.sell) && !has(self.suspend)
                      && !has(self.stopped)'
                maxItems: 32
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              bindAddress:
                default: 127.0.0.1
                description: BindAddress is the IPv4 address at which this machine's
                  own apps reach the market. It cannot change.
                maxLength: 15
                type: string
                x-kubernetes-validations:
                - message: expected one IPv4 address of this machine
                  rule: isIP(self) && ip(self).family() == 4 && !ip(self).isUnspecified()
                - message: a market's address cannot change
                  rule: self == oldSelf
              comms:
                description: Comms is passed to every app. Empty means Both.
                enum:
                - XRPC
                - Firehose
                - Both
                type: string
              ingress:
                description: Ingress lets other machines reach the market. It can
                  be set, changed and removed at any time, and every account keeps
                  its DID.
                properties:
                  acmeDirectory:
                    description: ACMEDirectory is the certificate authority to ask
                      for each name. Naming one accepts its terms of service.
                    type: string
                  address:
                    description: Address is the IPv4 address of this machine that
                      the others dial, so that they need no DNS. Without a URL, the
                      market keeps its names and its port.
                    maxLength: 15
                    type: string
                    x-kubernetes-validations:
                    - message: expected an IPv4 address of this machine that other
                        machines reach
                      rule: isIP(self) && ip(self).family() == 4 && !ip(self).isUnspecified()
                        && !ip(self).isLoopback()
                  caFile:
                    description: CAFile holds the authority of those certificates,
                      if systems do not trust it already. Apps, guests and invitations
                      get it.
                    type: string
                  certFile:
                    description: CertFile holds a certificate for the names below
                      the URL, in PEM. Without it or ACMEDirectory, the market's own
                      authority gives one.
                    type: string
                  keyFile:
                    description: KeyFile holds its key.
                    type: string
                  url:
                    description: |-
                      URL is an origin such as https://market.example.org. Each service and app is then one label below it, as in alice.market.example.org.
                      The market listens on the URL's port, at Address or else at every address.
                    maxLength: 200
                    pattern: ^https://([a-z0-9-]{1,63}\.)+[a-z][a-z0-9-]*(:[1-9][0-9]{0,4})?/?$
                    type: string
                type: object
                x-kubernetes-validations:
                - message: 'certificates are for a url: give one'
                  rule: has(self.url) || !has(self.certFile) && !has(self.keyFile)
                    && !has(self.acmeDirectory) && !has(self.caFile)
              listeners:
                description: Listeners are further ports that serve some or all of
                  the market's names, with certificates from its own authority.
                items:
                  description: NetworkListener is a port of a local market.
                  properties:
                    components:
                      description: Components are the services and apps that it serves.
                        Empty means all.
                      items:
                        type: string
                      maxItems: 40
                      type: array
                      x-kubernetes-list-type: atomic
                    listen:
                      description: Listen is a HOST:PORT. Without the host, it means
                        every address.
                      maxLength: 64
                      type: string
                    name:
                      maxLength: 30
                      pattern: ^[a-z0-9]+(-[a-z0-9]+)*$
                      type: string
                  required:
                  - listen
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: 'market and ingress are the names of the built-in listeners:
                      choose another'
                    rule: '!(self.name in [''market'', ''ingress''])'
                maxItems: 8
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              overrides:
                additionalProperties:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                description: |-
                  Overrides are JSON merge patches by the name of a component. That of an app patches the spec of its object. That of plc, relay, alice,
                  bob or dispatcher sets callsPerSecond, loginsPerMinute and openCalls, which bound each address of another machine.
                maxProperties: 40
                type: object
              profile:
                default: market-network
                description: Profile must be market-network.
                maxLength: 64
                type: string
              suspend:
                description: Suspend suspends every app and starts nothing new. State
                  is kept, and contracts that exist go on.
                type: boolean
            type: object
          status:
            description: MarketNetworkStatus is what was observed of a local market.
            properties:
              apps:
                description: Apps also lists those that are still being removed.
                items:
                  description: NetworkAppStatus is what was observed of one app.
                  properties:
                    did:
                      type: string
                    kind:
                      description: AppKind is the kind of object that a local market
                        makes for an app.
                      enum:
                      - MarketBidder
                      - MarketRequester
                      - Gateway
                      - SshGateway
                      type: string
                    message:
                      type: string
                    name:
                      type: string
                    namespace:
                      description: Namespace holds the app's object, and a requester's
                        contracts. An SshGateway is in that of its gateway.
                      type: string
                    phase:
                      description: AppPhase sums up the state of a bidder or a requester.
                      enum:
                      - Pending
                      - Ready
                      - Suspended
                      - Deleting
                      - Failed
                      type: string
                    remote:
                      description: Remote is true for an app on another machine. It
                        is Ready while that machine is connected.
                      type: boolean
                  required:
                  - kind
                  - name
                  - namespace
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              bidderPdsUrl:
                type: string
              components:
                items:
                  description: NetworkComponent is one service of a local market.
                  properties:
                    name:
                      type: string
                    problem:
                      description: Problem says why its last probe failed.
                      type: string
                    url:
                      type: string
                  required:
                  - name
                  - url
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
              instanceId:
                description: InstanceID names the market's database and secrets.
                pattern: ^[0-9a-f]{16}$
                type: string
              listeners:
                description: Listeners are the market's own port, that of its ingress,
                  and those of the spec.
                items:
                  description: NetworkListenerStatus is what was observed of one port.
                  properties:
                    listen:
                      type: string
                    name:
                      type: string
                    problem:
                      description: Problem says why it is not open, or why one of
                        its names has no certificate.
                      type: string
                  required:
                  - listen
                  - name
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              message:
                type: string
              network:
                description: Network is what apps are given. It is set once the services
                  have run.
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
              observedGeneration:
                format: int64
                type: integer
              phase:
                description: NetworkPhase sums up the state of a local market.
                enum:
                - Pending
                - Ready
                - Suspended
                - Failed
                - Deleting
                type: string
              port:
                description: Port is where every service and app of the market is
                  served. It never changes.
                format: int32
                type: integer
            type: object
        type: object
        x-kubernetes-validations:
        - message: a market's name is at most 30 lowercase letters and digits, with
            single dashes between them
          rule: self.metadata.name.size() <= 30 && self.metadata.name.matches('^[a-z0-9]+(-[a-z0-9]+)*$')
    served: true
    storage: true
    subresources:
      status: {}
