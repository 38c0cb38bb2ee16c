---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: clusterlinks.socialweb.computer
spec:
  group: socialweb.computer
  names:
    kind: ClusterLink
    listKind: ClusterLinkList
    plural: clusterlinks
    singular: clusterlink
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterRef.name
      name: Cluster
      type: string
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
        description: ClusterLink says how nodes reach a cluster. The daemon keeps
          one for each cluster that has had a claim.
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
            description: ClusterLinkSpec says where a link leads.
            properties:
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
              service:
                type: string
              targetPort:
                description: TargetPort is the port of the cluster's API proxy.
                format: int32
                type: integer
            required:
            - clusterRef
            - service
            - targetPort
            type: object
          status:
            description: ClusterLinkStatus is what was observed of a link.
            properties:
              did:
                description: DID is the same key as a did:key.
                type: string
              endpointId:
                description: EndpointID is the ed25519 key that nodes dial.
                type: string
              message:
                type: string
              phase:
                description: LinkPhase sums up a link's state.
                enum:
                - Pending
                - Listening
                - Failed
                type: string
              ticket:
                description: Ticket is the address that nodes dial. It is no secret,
                  since it grants nothing.
                type: string
            type: object
        required:
        - spec
        type: object
    selectableFields:
    - jsonPath: .spec.clusterRef.name
    served: true
    storage: true
    subresources:
      status: {}
