# The store has no setting, so nothing that a tenant writes here can say where the daemon connects.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clustersecretstores.external-secrets.io
spec:
  group: external-secrets.io
  scope: Cluster
  names: {kind: ClusterSecretStore, plural: clustersecretstores, singular: clustersecretstore, shortNames: [css], categories: [external-secrets]}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Status, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          description: Stands for the cluster's own vault, and says whether that serves. Berth writes it.
          x-kubernetes-validations:
            - rule: self.metadata.name == 'openbao'
              message: Berth serves only the store openbao, which is the cluster's own vault
          properties:
            spec:
              type: object
              properties:
                provider:
                  type: object
                  properties:
                    vault:
                      type: object
                      properties:
                        path: {type: string, enum: [secret]}
                        version: {type: string, enum: [v2]}
            status:
              type: object
              properties:
                conditions:
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
