---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: marketrequesters.socialweb.computer
spec:
  group: socialweb.computer
  names:
    kind: MarketRequester
    listKind: MarketRequesterList
    plural: marketrequesters
    singular: marketrequester
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.did
      name: DID
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          MarketRequester is an account that rents VMs. The ComputeContracts in its namespace name it.
          Deleting it releases them.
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
            description: MarketRequesterSpec is what is wanted of a requester.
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
              bidderDids:
                description: BidderDIDs are asked for every contract, beside the bidders
                  that are found.
                items:
                  type: string
                maxItems: 64
                type: array
                x-kubernetes-list-type: atomic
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
            description: MarketAppStatus is what was observed of a bidder or a requester.
            properties:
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
              did:
                description: DID is the account's DID, from the first login on.
                type: string
              endpoint:
                description: Endpoint is the origin at which peers reach the app.
                type: string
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
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
