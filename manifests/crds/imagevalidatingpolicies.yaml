apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: imagevalidatingpolicies.policies.kyverno.io
spec:
  group: policies.kyverno.io
  scope: Cluster
  names:
    kind: ImageValidatingPolicy
    plural: imagevalidatingpolicies
    singular: imagevalidatingpolicy
    shortNames: [ivpol]
    categories: [kyverno]
  versions:
    # Kyverno stores this version too, so either definition can replace the other.
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns: &columns
        - {name: Ready, type: boolean, jsonPath: .status.conditionStatus.ready}
        - {name: Message, type: string, jsonPath: .status.conditionStatus.message}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema: &schema
        openAPIV3Schema:
          description: CEL expressions that verify images anywhere in the cluster.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              # Nothing is pruned, so a misspelt field reaches kubegate's checks and is named there.
              x-kubernetes-preserve-unknown-fields: true
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
    - name: v1
      served: true
      storage: false
      subresources: {status: {}}
      additionalPrinterColumns: *columns
      schema: *schema
    - name: v1alpha1
      served: true
      storage: false
      subresources: {status: {}}
      additionalPrinterColumns: *columns
      schema: *schema
