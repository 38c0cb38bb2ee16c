---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: sshgateways.socialweb.computer
spec:
  group: socialweb.computer
  names:
    kind: SshGateway
    listKind: SshGatewayList
    plural: sshgateways
    singular: sshgateway
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.listeners[0].url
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
        description: SshGateway runs each SSH connection in a fresh VM, rented as
          the account that logged in. Deleting it releases those VMs.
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
            description: SSHGatewaySpec is what is wanted of an SSH gateway.
            properties:
              gateway:
                description: Gateway names the Gateway, in the same namespace, whose
                  accounts, grants and quotas count. That cannot have the profile
                  requester.
                maxLength: 253
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: an SshGateway's gateway cannot change
                  rule: self == oldSelf
              idleTimeout:
                description: IdleTimeout is how long a named session is kept without
                  a connection. Unset means 5m.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: expected a duration of at least 1s, such as 5m
                  rule: duration(self) >= duration('1s')
              listen:
                default: :2222
                description: Listen is a HOST:PORT.
                maxLength: 64
                type: string
              maxAccounts:
                description: MaxAccounts is how many accounts may have VMs at a time.
                  The default is 64, and -1 means no limit.
                format: int64
                minimum: -1
                type: integer
              size:
                description: Size is the size of each VM. What is left out is a ComputeContract's
                  default.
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
              stopped:
                description: Stopped closes the port and ends the connections. Its
                  VMs are kept until it runs again or their hour ends. It shows Pending.
                type: boolean
              suspend:
                description: Suspend rents no new VM. Sessions that exist go on.
                type: boolean
            required:
            - gateway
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
    served: true
    storage: true
    subresources:
      status: {}
