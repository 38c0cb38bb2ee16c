# The fields that Berth acts on. Others are kept, so that the status can name them, and so are values that it does not know.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: externalsecrets.external-secrets.io
spec:
  group: external-secrets.io
  scope: Namespaced
  names: {kind: ExternalSecret, plural: externalsecrets, singular: externalsecret, shortNames: [es], categories: [external-secrets]}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Secret, type: string, jsonPath: .status.binding.name}
        - {name: Status, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Refreshed, type: date, jsonPath: .status.refreshTime}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message', priority: 1}
      schema:
        openAPIV3Schema:
          type: object
          description: Has Berth copy values from the cluster's vault into a Secret.
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                secretStoreRef:
                  type: object
                  description: Berth serves the kind ClusterSecretStore with the name openbao.
                  properties:
                    kind: {type: string}
                    name: {type: string}
                refreshPolicy: {type: string, description: "Periodic (the default), OnChange or CreatedOnce."}
                refreshInterval: {type: string, description: "Such as 30s. The default is 1h, the least is 5s, and 0 means once."}
                target:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    name: {type: string, maxLength: 253, description: "The Secret's name, if not this object's."}
                    creationPolicy: {type: string, description: "Owner (the default), Orphan, Merge or None."}
                    deletionPolicy: {type: string, description: "What follows when a value leaves the vault: Retain (the default), Delete or Merge."}
                    immutable: {type: boolean, description: "Writes the Secret once, and marks it immutable."}
                    template:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        type: {type: string, description: The Secret's type.}
                        engineVersion: {type: string, description: Only v2.}
                        mergePolicy: {type: string, description: "Replace (the default), or Merge to keep the values that were read too."}
                        data: &texts
                          type: object
                          additionalProperties: {type: string}
                        metadata:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties: {labels: *texts, annotations: *texts}
                data:
                  type: array
                  description: Single values. They replace those of dataFrom that have the same name.
                  items:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    required: [secretKey, remoteRef]
                    properties:
                      secretKey: {type: string, description: The value's name in the Secret.}
                      remoteRef: &reference
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        required: [key]
                        properties:
                          key: {type: string, description: "The secret's path, with or without secret/ before it."}
                          property: {type: string, description: "A field, or a path of fields with dots. Without it, the whole secret."}
                          version: {type: string, description: "A version's number, if not the newest."}
                          conversionStrategy: &conversion {type: string, description: "What a character becomes that no name may have: _ with Default, its code with Unicode."}
                          decodingStrategy: &decoding {type: string, description: "None (the default), Base64, Base64URL or Auto."}
                dataFrom:
                  type: array
                  description: Sets of values. Each entry has extract, for the fields of one secret, or find, for many secrets as JSON.
                  items:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      extract: *reference
                      find:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        properties:
                          path: {type: string, description: The folder to search.}
                          name:
                            type: object
                            properties:
                              regexp: {type: string, description: It is matched against a secret's whole path.}
                          tags: *texts
                          conversionStrategy: *conversion
                          decodingStrategy: *decoding
                      rewrite:
                        type: array
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            regexp:
                              type: object
                              required: [source, target]
                              properties:
                                source: {type: string}
                                target: {type: string}
            status:
              type: object
              properties:
                refreshTime: {type: string, format: date-time, nullable: true, description: When the vault was last read with success.}
                syncedResourceVersion: {type: string, description: "Stands for the spec, labels and annotations of that time."}
                binding:
                  type: object
                  properties:
                    name: {type: string}
                conditions:
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
