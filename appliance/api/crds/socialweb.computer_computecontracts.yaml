---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: computecontracts.socialweb.computer
spec:
  group: socialweb.computer
  names:
    kind: ComputeContract
    listKind: ComputeContractList
    plural: computecontracts
    singular: computecontract
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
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
        description: ComputeContract is one rental on the market. Deleting it releases
          its guest first.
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
            description: ComputeContractSpec is the VM that is wanted. A change does
              not reach a request that is published already.
            properties:
              adopt:
                description: Adopt is the at-uri of the receipt of a guest that the
                  account has already rented. No request is published.
                maxLength: 1024
                pattern: ^at://
                type: string
              bidTimeoutSec:
                default: 1800
                description: BidTimeoutSec is how long requests are posted while no
                  bid comes.
                format: int64
                maximum: 86400
                minimum: 1
                type: integer
              bidderDids:
                description: BidderDIDs are asked beside the bidders that are found.
                items:
                  type: string
                maxItems: 64
                type: array
                x-kubernetes-list-type: atomic
              cpus:
                default: 1
                format: int64
                maximum: 4096
                minimum: 1
                type: integer
              denyBidderDids:
                description: DenyBidderDIDs are bidders whose bids are not taken.
                items:
                  type: string
                maxItems: 256
                type: array
                x-kubernetes-list-type: atomic
              disk:
                default: 10G
                description: Disk is a size such as 10G.
                pattern: ^[1-9][0-9]{0,8}[KMGTkmgt]?[iI]?[bB]?$
                type: string
              expiresAt:
                description: ExpiresAt asks for an end other than the bidder's own,
                  which is 24 hours at most.
                format: date-time
                type: string
              memory:
                default: 1G
                description: Memory is a size such as 512M or 4G.
                pattern: ^[1-9][0-9]{0,8}[KMGTkmgt]?[iI]?[bB]?$
                type: string
              nodeJoin:
                description: NodeJoin makes the guest a cluster's node. It then runs
                  `berth node` in place of the link to its sshd.
                properties:
                  audience:
                    description: Audience is that of the token with which the guest
                      joins.
                    maxLength: 1024
                    type: string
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
                  nodeAgent:
                    description: Download pins a program, which is at BASE/downloads/SHA256/NAME.
                    properties:
                      aarch64:
                        pattern: ^[0-9a-f]{64}$
                        type: string
                      base:
                        description: Base is the origin to download from. Empty means
                          the requester's origin.
                        maxLength: 2048
                        pattern: ^https?://[-a-zA-Z0-9._~:/]+$
                        type: string
                      x86_64:
                        pattern: ^[0-9a-f]{64}$
                        type: string
                    type: object
                required:
                - clusterRef
                - nodeAgent
                type: object
              ownerDid:
                description: OwnerDID is the account that the VM is rented for.
                maxLength: 155
                type: string
              policy:
                description: Policy replaces the requester's own policy for this contract.
                pattern: ^((bidder-|requester-)?(tangled-vouch|only-me|mutuals)|open|under-4-cpus|bid-payload)$
                type: string
              policyArgs:
                additionalProperties:
                  type: string
                description: PolicyArgs are that policy's arguments.
                maxProperties: 8
                type: object
              release:
                description: Release ends the contract and keeps the object.
                type: boolean
              requester:
                description: Requester names the MarketRequester, in the same namespace,
                  whose account rents.
                maxLength: 253
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: a contract's requester cannot change
                  rule: self == oldSelf
              secrets:
                description: Secrets says that the guest fetches the bundle that was
                  stored for this contract.
                type: boolean
              sshAuthorizedKeys:
                description: SSHAuthorizedKeys may log in as root.
                items:
                  maxLength: 4096
                  type: string
                maxItems: 16
                type: array
                x-kubernetes-list-type: atomic
              ttlSecondsAfterFinished:
                default: 691200
                description: TTLSecondsAfterFinished is how long the object stays
                  once it is Released or Failed.
                format: int64
                maximum: 315360000
                minimum: 0
                type: integer
              userData:
                description: 'UserData is a #cloud-config. It is published for anyone
                  to read.'
                maxLength: 65536
                type: string
              vmName:
                description: VMName is the guest's role in its workload identity.
                  Empty means the contract's name.
                pattern: ^[a-zA-Z0-9][-a-zA-Z0-9._]{0,127}$
                type: string
              vmReadyTimeoutSec:
                default: 120
                description: VMReadyTimeoutSec is how long after the receipt the guest
                  may take to report, and then to fetch its secrets.
                format: int64
                maximum: 86400
                minimum: 1
                type: integer
            required:
            - requester
            type: object
          status:
            description: ComputeContractStatus is all that a requester needs to go
              on after a restart.
            properties:
              bids:
                description: Bids say what came of that request at each bidder. They
                  are at most 20, and those that got furthest come first.
                items:
                  description: Bid is what came of a request at one bidder.
                  properties:
                    bidder:
                      type: string
                    cost:
                      format: int64
                      type: integer
                    reason:
                      description: Reason is empty for a bid that can be taken. The
                        market reference lists the others.
                      type: string
                    ref:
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
                    refused:
                      description: Refused says in words why there is no bid, or why
                        it was not taken.
                      type: string
                  required:
                  - bidder
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              chosen:
                description: Chosen is the bid that was taken.
                properties:
                  considered:
                    description: Considered counts the answers that had come by then.
                    format: int32
                    type: integer
                  did:
                    type: string
                  reason:
                    description: Reason is firstFree, or bestWithinWindow for the
                      cheapest.
                    type: string
                  uri:
                    type: string
                required:
                - considered
                - did
                - reason
                - uri
                type: object
              contract:
                description: Contract is what the two parties have published.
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
              grant:
                description: Grant is the workload identity that may fetch the secrets.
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
              message:
                type: string
              phase:
                description: ContractPhase sums up a contract's state.
                enum:
                - Pending
                - Requesting
                - Held
                - Releasing
                - Released
                - Failed
                type: string
              release:
                description: Release is set once vm.delete is published.
                properties:
                  attempts:
                    description: Attempts counts the tries to tell it.
                    format: int32
                    type: integer
                  lastError:
                    description: LastError says why the last try failed, if it did.
                    type: string
                  startedAt:
                    format: date-time
                    type: string
                required:
                - attempts
                - startedAt
                type: object
              round:
                description: Round is the request that is open.
                properties:
                  key:
                    description: Key is the record key of the VM and of the RFP. It
                      is stored before they are published.
                    type: string
                  number:
                    description: Number counts from 1.
                    format: int32
                    type: integer
                  refusals:
                    description: Refusals counts the accepts that bidders turned down,
                      in all rounds.
                    format: int32
                    type: integer
                required:
                - number
                type: object
              secretsFetchedAt:
                format: date-time
                type: string
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: a contract's name is at most 128 lowercase letters, digits and
            dashes, and starts and ends with a letter or digit
          rule: self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,126}[a-z0-9])?$')
    served: true
    storage: true
    subresources:
      status: {}
