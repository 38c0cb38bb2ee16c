---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: nodeclaims.socialweb.computer
spec:
  group: socialweb.computer
  names:
    kind: NodeClaim
    listKind: NodeClaimList
    plural: nodeclaims
    singular: nodeclaim
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterRef.name
      name: Cluster
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.contract.winner
      name: Bidder
      type: string
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: NodeClaim asks for one worker node, which gets the claim's name.
          Deleting it releases the node.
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
            description: NodeClaimSpec is the node that is wanted.
            properties:
              adoptJoinedNode:
                description: AdoptJoinedNode takes over a node that joined under a
                  claim which is gone. Nothing is rented.
                type: boolean
              clusterRef:
                description: ClusterRef names a cluster in the same namespace.
                properties:
                  name:
                    maxLength: 63
                    minLength: 1
                    type: string
                required:
                - name
                type: object
                x-kubernetes-validations:
                - message: a claim's cluster cannot change
                  rule: self == oldSelf
              denyBidderDids:
                description: DenyBidderDIDs are bidders whose bids are not taken,
                  besides those whose guests have recently failed this cluster.
                items:
                  type: string
                maxItems: 128
                type: array
                x-kubernetes-list-type: atomic
              local:
                description: Local is the number of a node that the daemon runs on
                  the host, which counts as an own machine. The cluster's spec.nodes.local
                  makes these.
                format: int32
                type: integer
              ownMachine:
                description: OwnMachine marks the claim of a machine that joins by
                  token. Nothing is rented, and the autoscaler never releases it.
                type: boolean
              ownerDid:
                description: OwnerDID is the account that owns the cluster.
                maxLength: 155
                type: string
              size:
                description: Size is the size of the node's VM. What is left out is
                  the appliance's default.
                properties:
                  cpus:
                    format: int64
                    maximum: 4096
                    minimum: 1
                    type: integer
                  diskMiB:
                    format: int64
                    maximum: 999999999
                    minimum: 1024
                    type: integer
                  memoryMiB:
                    format: int64
                    maximum: 999999999
                    minimum: 512
                    type: integer
                type: object
            required:
            - clusterRef
            type: object
            x-kubernetes-validations:
            - message: ownMachine cannot change
              rule: (has(self.ownMachine) && self.ownMachine) == (has(oldSelf.ownMachine)
                && oldSelf.ownMachine)
          status:
            description: NodeClaimStatus is what was observed of a claim.
            properties:
              contract:
                description: Contract is a copy of the ComputeContract's status.contract.
                properties:
                  accept:
                    description: RecordRef names one version of a record.
                    properties:
                      cid:
                        type: string
                      uri:
                        type: string
                    required:
                    - cid
                    - uri
                    type: object
                  acceptedAt:
                    format: date-time
                    type: string
                  bid:
                    description: Bid is the bid that was chosen. It is stored before
                      the accept is published.
                    properties:
                      cid:
                        type: string
                      uri:
                        type: string
                    required:
                    - cid
                    - uri
                    type: object
                  failure:
                    description: Failure says why a contract that is Releasing will
                      end as Failed.
                    type: string
                  finishedAt:
                    format: date-time
                    type: string
                  heldAt:
                    format: date-time
                    type: string
                  hostKeys:
                    description: HostKeys are the guest's SSH host keys, each as its
                      type and its base64.
                    items:
                      type: string
                    type: array
                    x-kubernetes-list-type: atomic
                  outcome:
                    description: Outcome says how the request ended.
                    type: string
                  receipt:
                    description: RecordRef names one version of a record.
                    properties:
                      cid:
                        type: string
                      uri:
                        type: string
                    required:
                    - cid
                    - uri
                    type: object
                  receiptAt:
                    format: date-time
                    type: string
                  reportedAt:
                    description: ReportedAt is when the guest's address and host keys
                      were both known.
                    format: date-time
                    type: string
                  requestedAt:
                    description: RequestedAt is when the RFP's key was chosen.
                    format: date-time
                    type: string
                  rfp:
                    description: RecordRef names one version of a record.
                    properties:
                      cid:
                        type: string
                      uri:
                        type: string
                    required:
                    - cid
                    - uri
                    type: object
                  startedAt:
                    format: date-time
                    type: string
                  termination:
                    description: Termination is the bidder's report that a guest is
                      gone.
                    properties:
                      at:
                        format: date-time
                        type: string
                      exitCode:
                        format: int64
                        type: integer
                      reason:
                        type: string
                    required:
                    - at
                    - reason
                    type: object
                  vmAddress:
                    description: VMAddress is the ticket of the link that leads to
                      the guest's sshd.
                    type: string
                  winner:
                    description: Winner is the bidder's DID.
                    type: string
                type: object
              draining:
                description: Drain says why a node is being emptied.
                enum:
                - ScaleIn
                - Expiry
                - Upgrade
                - Sleep
                type: string
              endedAt:
                format: date-time
                type: string
              expiresAt:
                description: ExpiresAt is when the contract ends, or the join token
                  while it is unused.
                format: date-time
                type: string
              fqdn:
                description: FQDN is the address that the guest reported.
                type: string
              grant:
                description: Grant is the workload identity that may join as this
                  node.
                properties:
                  audience:
                    type: string
                  issuer:
                    type: string
                  record:
                    description: Record is the URI of the record that lists the guest's
                      audiences, for a bidder that may need one.
                    type: string
                  role:
                    type: string
                  subject:
                    type: string
                required:
                - audience
                - issuer
                - role
                - subject
                type: object
              infra:
                description: Infra places a claim among its cluster's contracts.
                properties:
                  contract:
                    description: Contract names the ComputeContract, which is in its
                      requester's namespace.
                    type: string
                  entry:
                    type: string
                  group:
                    type: string
                  requester:
                    description: RequesterRef names a MarketRequester.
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
                  state:
                    description: EntryState says what a claim wants of the market.
                    enum:
                    - Staged
                    - Requested
                    - Released
                    type: string
                required:
                - entry
                - group
                type: object
              instance:
                description: Instance is the cluster's instance id. A cluster that
                  is created again under the same name takes over no claim.
                type: string
              joinedAt:
                description: JoinedAt is when the cluster first heard from the node's
                  kubelet.
                format: date-time
                type: string
              linkUp:
                description: LinkUp is true while logs, exec and webhooks can reach
                  the node.
                type: boolean
              message:
                description: Message names the step that the claim is at, or why it
                  ended.
                type: string
              phase:
                description: ClaimPhase sums up a claim's state.
                enum:
                - Pending
                - Bidding
                - Adopting
                - Provisioning
                - Joining
                - Running
                - Failed
                - Lost
                - Released
                type: string
              podRange:
                description: PodRange holds the node's pods. Its first address is
                  the node's own.
                type: string
              ready:
                description: Ready is true while the node takes pods, which it does
                  only once its DNS answers.
                type: boolean
              readyAt:
                description: ReadyAt is when the node first took pods.
                format: date-time
                type: string
              replacedAt:
                description: ReplacedAt is set while a rented node that is not ready
                  is kept only for its volumes. The autoscaler does not count it.
                format: date-time
                type: string
              volumeCount:
                description: VolumeCount counts them all.
                format: int32
                type: integer
              volumes:
                description: Volumes are those whose only copy is on the node, up
                  to 100, as the cluster last showed them.
                items:
                  description: NodeVolume is a PersistentVolume on a node's own disk.
                  properties:
                    claim:
                      description: Claim is the PersistentVolumeClaim that it is or
                        was bound to, as namespace/name.
                      type: string
                    name:
                      type: string
                  required:
                  - name
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              warning:
                description: Warning is what the cluster's owner should know about
                  the node.
                type: string
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: a node's name is at most 63 lowercase letters, digits and dashes,
            and starts and ends with a letter or digit
          rule: self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')
    selectableFields:
    - jsonPath: .spec.clusterRef.name
    served: true
    storage: true
    subresources:
      status: {}
